"""Transcribing speech by connectionist temporal classification."""
