# @package _global_
# Nightly prices of Inside Airbnb listings, from text, categorical and numeric columns: experiment=listings data.path=...
defaults:
  - override /data: table
  - _self_

data:
  name: listings
  text: [name, description, neighborhood_overview]
  categorical: [neighbourhood_cleansed, property_type, room_type, bathrooms_text, instant_bookable]
  numeric: [accommodates, bedrooms, beds, minimum_nights, number_of_reviews, review_scores_rating]
  target: price
  task: regression
  target_scale: log
  how_to_get: Give a listings.csv from insideairbnb.com, with plain numbers as prices, as data.path.
  suggested:
    max_length: [20, 100, 50]
    lr: 3e-3
