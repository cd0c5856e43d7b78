"""Fitted once on training rows; turn columns into arrays."""
