"""A configuration-driven experiment runner for sequence models."""

__version__ = "0.1.0"
