_target_: runner.data.encoders.subwords.BytePairs
vocab_size: ${suggested:bpe_size,8000}
min_count: 2
lowercase: ${suggested:lowercase,auto}  # auto: yes, if most texts have several words
compose_accents: true
split: unicode  # or gpt2, which cuts at combining marks
fit_fraction: 1.0
