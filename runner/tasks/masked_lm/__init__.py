"""Predicting the tokens that were hidden in a text."""
