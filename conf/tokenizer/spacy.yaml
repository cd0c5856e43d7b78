_target_: runner.data.tokenizers.vocabulary.Spacy
name: en
vocab_size: 30000
min_count: 2
lowercase: ${suggested:lowercase,auto}
compose_accents: true
fit_fraction: 1.0
