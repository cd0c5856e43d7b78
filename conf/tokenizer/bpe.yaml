_target_: runner.data.tokenizers.subwords.BytePairs
vocab_size: ${suggested:bpe_size,8000}
min_count: 2
lowercase: ${suggested:lowercase,auto}
compose_accents: true
# How text is cut into words before merging. `unicode` keeps combining marks in a word, and `gpt2` does not.
split: unicode
fit_fraction: 1.0
