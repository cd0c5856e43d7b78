# @package _global_
# Jigsaw's Toxic Comment Classification: six labels on Wikipedia comments.
defaults:
  - _table
  - _self_
  - override /tokenizer: backoff
  - override /model: lstm

data:
  name: toxic
  text: comment_text
  target: [toxic, severe_toxic, obscene, threat, insult, identity_hate]
  drop_labels: [-1]
  hub: thesofakillers/jigsaw-toxic-comment-classification-challenge  # The hub id that is used when there is no path.
  hub_files: [train.csv, test.csv, test_labels.csv]  # The files to fetch from there.
  fallback: sample
  sample: runner.data.rows.samples.write_comments  # The function that writes the built-in sample.
  sample_name: synthetic sample  # What messages call that sample.
  # The advice that is printed when the data is missing.
  how_to_get: >-
    Download kaggle.com/c/jigsaw-toxic-comment-classification-challenge, and give its folder or zip as data.path.
  suggested:  # The first of each pair of numbers is tuned for the default model, and the second serves all others.
    lr: ${when:model.cell,lstm,1.2e-2,8e-3}
    batch_size: ${when:model.cell,lstm,128,64}
    auto_steps: ${when:model.cell,lstm,300,null}
    hidden: ${when:model.cell,lstm,32,64}
    embedding: ${when:model.vectors,null,64,128}  # A file of word vectors has to fit the usual width.
    dropout: 0.3
    monitor: val/loss  # The mean AUC depends too much on the dozen threats among the validation rows.
