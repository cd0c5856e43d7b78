"""Statistics and reports over finished runs. No torch."""
