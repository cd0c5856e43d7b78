# @package _global_
# Your own table: data=table data.path=reviews.csv data.text=review data.target=stars
defaults:
  - _table
  - _self_
  - override /tokenizer: backoff
  - override /model: lstm

data:
  how_to_get: Give your file, as in data.path=reviews.csv.
  suggested:
    lr: 8e-3
    batch_size: 32
    embedding: ${when:model.vectors,null,64,128}  # A file of word vectors has to fit the usual width.
    dropout: 0.5
    auto_steps: 180
    label_smoothing: auto
