"""A local DataFile under the name and signature that the finder of tables uses."""

from pathlib import Path

from runner.data.files.open import ZIP_MAGIC, DataFile

__all__ = ["ZIP_MAGIC", "TableFile"]


class TableFile(DataFile):
    def __init__(self, path: Path, members: tuple[str, ...] = ()) -> None:
        super().__init__(str(path), DataFile(str(path), members=members).base_name, members=members)
