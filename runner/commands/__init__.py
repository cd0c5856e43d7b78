"""The terminal's side: one module a command."""
