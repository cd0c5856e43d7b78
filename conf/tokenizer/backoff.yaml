# Common words, and the others spelled out in parts. Built-in models read its character n-grams.
_target_: runner.data.tokenizers.backoff.Backoff
vocab_size: 30000
min_count: 2
lowercase: ${suggested:lowercase,auto}
compose_accents: true
fit_fraction: 1.0
