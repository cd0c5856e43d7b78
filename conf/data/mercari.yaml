# @package _global_
# Kaggle's Mercari Price Suggestion: a price from a listing's name, description and attributes.
defaults:
  - _table
  - _self_

data:
  name: mercari
  text: [name, item_description]
  categorical: [brand_name, category_name, item_condition_id, shipping]
  target: price
  id: train_id
  task: regression
  target_scale: log
  how_to_get: Download kaggle.com/c/mercari-price-suggestion-challenge, and give train.tsv or its folder as data.path.
  suggested:
    max_length: [20, 100]
    batch_size: 256
    dropout: 0.2
