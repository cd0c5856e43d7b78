"""One file for each kind of column. See "Fields" in docs/architecture.md."""
