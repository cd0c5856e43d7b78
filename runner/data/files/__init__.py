"""Finds, opens and reads data files as people save them, for every kind of source. docs/files.md has the rules."""

from runner.data.files.locate.paths import find_files
from runner.data.files.open import DataFile
from runner.data.files.reader import TableReader
from runner.data.files.request import ReadOptions, Wanted
from runner.data.files.strings import as_strings

__all__ = ["DataFile", "ReadOptions", "TableReader", "Wanted", "as_strings", "find_files"]
