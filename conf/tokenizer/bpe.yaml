_target_: runner.data.encoders.subwords.BytePairs
vocab_size: ${suggested:bpe_size,8000}
min_count: 2
lowercase: ${suggested:lowercase,true}
fit_fraction: 1.0
