"""The format of a run's folder."""
