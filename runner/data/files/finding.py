"""From data.path to the table files that it names."""

import glob
import os
import re
import zipfile
from pathlib import Path, PurePosixPath

from runner.data.files import limits
from runner.data.files.unpacking import ZIP_MAGIC, TableFile
from runner.errors import UsageError, nearest

_TABLE = re.compile(r"\.(csv|tsv|tab|psv|json|jsonl|ndjson|parquet|pq|xlsx|xlsm|xlsb|xls|ods|smi|smiles)$", re.I)
_MAYBE_TABLE = re.compile(r"\.(txt|dat|data)$|^[^.]+$", re.I)
_NOT_DATA = re.compile(
    r"\.|~\$|__MACOSX$|_SUCCESS$|(read_?me|licen[cs]e|changelog)(\.|$)|(dataset[-_](infos?|metadata|dict)|datapackage)\.json$",
    re.I,
)
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


def find_files(path: str) -> list[TableFile]:
    """A file, a zip's members, a glob's matches or a folder's table files, sorted."""
    given = Path(os.path.expanduser(path))
    try:
        if given.is_dir():
            files = _tables([TableFile(each) for each in given.iterdir() if each.is_file() and _is_data(each.name)])
        elif given.is_file():
            files = _expand(TableFile(given))
        elif given.exists():
            raise UsageError(f"data.path: {path} is a pipe or a device, and a table is read twice. Save it to a file.")
        else:
            matches = [Path(each) for each in glob.glob(str(given), recursive=True)]
            if not matches:
                raise UsageError(_nothing_at(given))
            found = [TableFile(each) for each in matches if each.is_file() and _is_data(each.name)]
            files = _tables(found) or [member for file in found for member in _expand(file)]
    except OSError as error:
        raise UsageError(f"data.path: {path} cannot be read: {error.strerror}.") from None
    if not files:
        raise UsageError(f"data.path: {path} holds no table file (CSV, TSV, JSON, JSON Lines, Parquet, Excel or .smi).")
    return sorted(files, key=lambda file: (file.path, file.members))


def _nothing_at(path: Path) -> str:
    missing = path
    while not missing.parent.exists():
        missing = missing.parent
    if not missing.parent.is_dir():
        return f"data.path: {missing.parent} is a file, so there is no {path}. Name the file itself."
    known = sorted(each.name for each in missing.parent.iterdir() if _is_data(each.name))
    return f"data.path: {path} was not found: {missing.parent.absolute()} has no '{missing.name}'. " + nearest(
        missing.name, known
    )


def _is_data(name: str) -> bool:
    return not any(_NOT_DATA.match(part) for part in PurePosixPath(name.replace("\\", "/")).parts if part != "..")


def _tables(files: list[TableFile]) -> list[TableFile]:
    """Among many files only the name can tell a table from a note or a picture."""
    zips = [file for file in files if str(file).lower().endswith(".zip")]
    packed = [member for file in zips for member in _expand(file)]
    files = [file for file in files if file not in zips]
    # A download that was unpacked in place would otherwise be read twice.
    plain = {file.name for file in files if str(file).endswith(file.name)}
    files = [file for file in files if str(file).endswith(file.name) or file.name not in plain]
    loose = {file.name for file in files}
    files += [file for file in packed if file.name not in loose]
    return [file for file in files if _TABLE.search(file.name)] or [
        file for file in files if _MAYBE_TABLE.search(file.name)
    ]


def _expand(file: TableFile) -> list[TableFile]:
    """A zip's table files; any other file as it is."""
    with file.open() as stream:
        if not stream.read(4).startswith(ZIP_MAGIC):
            return [file]
    with file.open(seekable=True) as stream, zipfile.ZipFile(stream) as archive:
        names = [info.filename for info in archive.infolist() if not info.is_dir()]
    if _WORKBOOK_PARTS.intersection(names):
        return [file]
    if len(file.members) >= limits.WRAPPERS:
        raise UsageError(f"{file} is packed more than {limits.WRAPPERS} times over. Unpack it first.")
    if len(names) > limits.ZIP_MEMBERS:
        raise UsageError(f"{file} holds more than {limits.ZIP_MEMBERS:,} files, which is the limit. Unpack it first.")
    if len(set(names)) < len(names):
        raise UsageError(f"{file} holds two files of the same name. Unpack it, and keep the right one.")
    members = [TableFile(file.path, (*file.members, name)) for name in names if _is_data(name)]
    return _expand(members[0]) if len(members) == 1 else _tables(members)
