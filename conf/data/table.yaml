# @package _global_
# Your own table: data=table data.path=reviews.csv data.text=review data.target=stars
defaults:
  - _table
  - _self_
  - override /tokenizer: backoff

data:
  how_to_get: Give your file, as in data.path=reviews.csv.
  suggested:
    lr: 8e-3
    batch_size: 32
    dropout: 0.5
    auto_steps: 400
    label_smoothing: auto
