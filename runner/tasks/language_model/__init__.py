"""Predicting each next token of a text."""
