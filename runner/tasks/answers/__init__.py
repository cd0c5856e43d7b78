"""Answering with a text, for `data=seq2seq` and `data=chat`."""
