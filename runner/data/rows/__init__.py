"""The steps of a source between its files and a corpus: locating, reading cells and targets, splitting, caching."""
