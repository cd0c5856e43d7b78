_target_: runner.data.tokenizers.vocabulary.Words
vocab_size: 30000  # The most tokens in the vocabulary.
min_count: 2  # How often a token has to occur in the training rows.
lowercase: ${suggested:lowercase,auto}  # Lowercase the texts. `auto` does so if most have several words.
compose_accents: true  # Convert texts to Unicode's NFC.
fit_fraction: 1.0  # Fit the vocabulary on this share of the training rows.
