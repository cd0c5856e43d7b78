"""Predicting quantities."""
