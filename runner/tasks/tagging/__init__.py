"""Predicting a tag for each word."""
