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
    dropout: 0.5
    # The default model is narrower than the others, and needs fewer steps. Word vectors have to fit the usual width.
    embedding: ${when:model.vectors,null,${when:model.cell,lstm,64,128},128}
    auto_steps: ${when:model.cell,lstm,180,400}
    label_smoothing: auto
