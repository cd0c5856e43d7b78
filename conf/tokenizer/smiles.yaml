_target_: runner.data.tokenizers.vocabulary.Atoms
vocab_size: null
min_count: 1
fit_fraction: 1.0
