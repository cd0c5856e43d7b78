_target_: runner.data.tokenizers.vocabulary.Characters
vocab_size: 1000
min_count: 1
lowercase: false
compose_accents: true
fit_fraction: 1.0
