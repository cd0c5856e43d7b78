"""Data whose target is a text: inputs with their references, and conversations."""
