# @package _global_
# Nightly prices of Inside Airbnb listings, from text, categorical and numeric columns: experiment=listings data.path=...
defaults:
  - override /data: table
  - override /tokenizer: word
  - override /padding: longest
  - override /model: bag
  - _self_

data:
  name: listings
  text: [name, description, neighborhood_overview]
  categorical: [neighbourhood_cleansed, property_type, room_type, bathrooms_text, instant_bookable]
  numeric: [accommodates, bedrooms, beds, minimum_nights, number_of_reviews, review_scores_rating]
  target: price
  task: {_target_: runner.tasks.regression.task.Regression, huber: 1.0}  # prices run from 0 to a million
  target_scale: log
  how_to_get: Give a listings.csv from insideairbnb.com, with plain numbers as prices, as data.path.
  suggested:
    max_length: [20, 256, 256]
    lr: 3e-3
    max_epochs: 3
