"""Keeps release 1's choice of files and splits, so that a run of format 1 resumes on the rows it began with."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runner.data.files.locate.ignored import may_be_data, unzipped, with_zips_opened
from runner.data.files.locate.listing import list_files
from runner.data.files.locate.split_names import TEST, TEST_LABELS, TRAIN, VAL, FilesBySplit
from runner.data.files.open import DataFile
from runner.errors import require

_TABLE = re.compile(r"\.(csv|tsv|tab|psv|json|jsonl|ndjson|parquet|pq|xlsx|xlsm|xlsb|xls|ods|smi|smiles)$", re.I)
_MAYBE_TABLE = re.compile(r"\.(txt|dat|data)$|^[^.]+$", re.I)
_NOT_TEXT = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\..*)?|thumbs\.db|desktop\.ini|_success", re.I)
_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST} | dict.fromkeys(("val", "valid", "validation", "dev"), VAL)


def find_tables(path: str, key: str) -> list[DataFile]:
    """List the tables at a path. No subfolder is looked into, except in a zip."""
    listing = list_files(path, key, lambda names, subfolders: False)
    direct = [file for file in listing.direct() if listing.one_file or may_be_data(file.name)]
    files = unzipped(direct[0]) if listing.one_file else with_zips_opened(direct)
    by_name = ([file for file in files if names.search(file.base_name)] for names in (_TABLE, _MAYBE_TABLE))
    files = next(filter(None, by_name), files)
    require(files, f"{key}: {path} holds no table file.")
    return sorted(files, key=lambda file: (file.path, file.members))


def table_splits(files: Sequence[DataFile], key: str) -> FilesBySplit:
    """Sort tables into splits by a word anywhere in a file's own name. A name that is that word alone wins."""
    named: FilesBySplit = defaultdict(list)
    exactly: FilesBySplit = defaultdict(list)
    for file in files:
        words = re.findall(r"[a-z]+|\d+", file.base_name.lower().rsplit(".", 1)[0])
        splits = {_WORDS[word] for word in words if word in _WORDS}
        if words == ["test", "labels"]:
            named[TEST_LABELS].append(file)
        elif len(splits) == 1:
            (exactly if len(words) == 1 else named)[splits.pop()].append(file)
    by_split = dict(sorted({**named, **exactly}.items()))
    if len(files) == 1 or not by_split:
        return {TRAIN: list(files)}
    require(TRAIN in by_split, f"{key} no longer holds the file named train that the run began with.")
    return by_split


def text_splits(path: str, key: str) -> FilesBySplit:
    """Sort a corpus's files into splits. Every file is data, and the last split's word in its path counts."""
    place = Path(path).expanduser()
    matches = [place] if place.exists() else [Path(match) for match in glob.glob(str(place), recursive=True)]
    files = [place] if place.is_file() else sorted({file for match in matches for file in _files_under(match)})
    require(files, f"{key}: there are no data files at {path}. Give a file, a folder, a glob, a URL or a hub id.")
    root = place if place.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    named: dict[int | None, list[DataFile]] = defaultdict(list)
    known = _WORDS | {"testing": TEST}
    for file in files:
        name = file.relative_to(root).as_posix()
        words = [word for word in re.findall("[a-z]+", name.lower()) if word in known and len(files) > 1]
        named[known[words[-1]] if words else None].append(DataFile(str(file), name, file.stat().st_size))
    splits = {split: own for split, own in named.items() if split is not None}
    return {TRAIN: named[None], **splits} if None in named else splits


def _files_under(place: Path) -> list[Path]:
    if place.is_dir():
        return [file for entry in place.iterdir() if entry.name[0] != "." for file in _files_under(entry)]
    return [place] if place.is_file() and not _NOT_TEXT.fullmatch(place.name) else []
