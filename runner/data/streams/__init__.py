"""Corpora of any size, and mixtures of sources. Start at stream.py for a stream, and at tables.py for mixed tables."""
