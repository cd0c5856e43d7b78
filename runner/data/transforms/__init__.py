"""Functions that turn a row into zero, one or many items, and functions on padded batches."""
