_target_: runner.data.encoders.vocabulary.Words
vocab_size: 30000
min_count: 2
lowercase: ${suggested:lowercase,auto}  # auto: yes, if most texts have several words
compose_accents: true
fit_fraction: 1.0
