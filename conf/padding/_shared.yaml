# The keys that every padding option has.

# The most tokens in an item, or `null`. Several fields take a list or `{field: limit}`.
max_length: ${suggested:max_length,200}
batch_size: ${suggested:batch_size,64}  # The items in a batch, on each rank.
batch_tokens: ${suggested:batch_tokens,null}  # In place of `batch_size`, the most items times width.
side: right  # Pad on the `right` or the `left`.
truncate: head  # What a longer text keeps: its `head`, its `tail` or `both` ends.
mask: true  # `false` lets the model see the padding.
min_width: 1  # The least width of a batch.
multiple_of: 1  # Widths are rounded up to a multiple of this.
eval: null  # Another padding option, or keys to change, for validation, test and `predict`.
