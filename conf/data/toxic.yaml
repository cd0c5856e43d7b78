# @package _global_
# Jigsaw's Toxic Comment Classification: six labels on Wikipedia comments.
defaults:
  - _table
  - _self_

data:
  name: toxic
  text: comment_text
  target: [toxic, severe_toxic, obscene, threat, insult, identity_hate]
  drop_labels: [-1]
  hub: thesofakillers/jigsaw-toxic-comment-classification-challenge
  hub_files: [train.csv, test.csv, test_labels.csv]
  fallback: sample
  sample: runner.data.sources.synthetic_comments.write_sample
  sample_name: synthetic sample
  how_to_get: >-
    Download kaggle.com/c/jigsaw-toxic-comment-classification-challenge, and give its folder or zip as data.path.
  suggested:
    lr: 8e-3
    dropout: 0.5
    monitor: val/loss  # the mean AUC hangs on a dozen threats among the validation rows
