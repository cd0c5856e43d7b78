# Common words, and the others spelled out in parts. Built-in models read its character n-grams.
_target_: runner.data.tokenizers.backoff.Backoff
vocab_size: 30000
min_count: 2
# How many n-grams a built-in model knows. With `null` it hashes all of two to five characters, and has no IDF.
ngrams: ${suggested:ngrams,100000}
lowercase: ${suggested:lowercase,auto}
compose_accents: true
fit_fraction: 1.0
