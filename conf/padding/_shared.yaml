max_length: ${suggested:max_length,200}  # one for all fields, a list, or {field: limit}; null: no limit
batch_size: ${suggested:batch_size,64}
batch_tokens: ${suggested:batch_tokens,null}  # instead of batch_size: rows x width at most
side: right
truncate: head  # what a long text keeps: head, tail or both
mask: true  # false: the model sees the padding
min_width: 1
multiple_of: 1
eval: null  # another option, or keys to change, for validation, test and predict
