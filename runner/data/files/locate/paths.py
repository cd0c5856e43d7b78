"""Leads from the paths that a user gives to the files of each split. docs/files.md has the rules."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from runner.console import notice
from runner.data.files.formats.parallel import paired, side_of
from runner.data.files.locate import folder_tables
from runner.data.files.locate.ignored import (
    in_run_folders,
    is_other_kind,
    may_be_data,
    named_from_their_folder,
    texts_among,
    unzipped,
    with_zips_opened,
    without_dataset_extras,
)
from runner.data.files.locate.listing import is_http, list_files, parts
from runner.data.files.locate.split_names import (
    PATH_KEYS,
    SPLIT_NAMES,
    TEST,
    TEST_LABELS,
    TRAIN,
    VAL,
    FilesBySplit,
    is_test_labels,
    sort_into_splits,
    split_named_by,
)
from runner.data.files.open import DataFile
from runner.errors import UsageError, nearest, require, some_names

_TABLE = re.compile(
    r"\.(csv|tsv|tab|psv|json|jsonl|ndjson|parquet|pq|arrow|feather|xlsx|xlsm|xlsb|xls|ods|smi|smiles"
    r"|conll\w*|iob\w?|bio(es)?|bmes)$",
    re.I,
)
_MAYBE_TABLE = re.compile(r"\.(txt|dat|data|label|train|valid|dev|test[ab]?)$|^[^.]+$", re.I)


@dataclass(frozen=True)
class Found:
    """The data files at one path, before they are sorted into splits."""

    files: list[DataFile]
    by_glob: bool = False
    # Where each class has a folder, `files` are the folders above those, and this has the texts under each.
    texts_of_classes: Mapping[DataFile, list[DataFile]] = field(default_factory=dict)


def find_files(path: str, key: str = "data.path", columns: Sequence[str] = ()) -> list[DataFile]:
    """Give the table files at a path, whatever their splits, as `predict` reads them."""
    found = find_tables(path, key, columns)
    if found.texts_of_classes:
        raise UsageError(f"{key}: {path} holds a folder of texts for each class. Give a table of the texts instead.")
    return found.files


def find_tables(path: str, key: str, columns: Sequence[str] = ()) -> Found:
    """Find the tables at a path. Subfolders count if they are splits or classes, or hold files that are splits.

    Files that are named after the `columns`, as train.de and train.en, are one table.
    """
    listing = list_files(path, key, _has_tables_deeper)
    if listing.one_file:
        files = unzipped(listing.files[0])
        if len(files) == 1:
            return Found(_with_other_sides(files[0], key, columns))
        direct = files
    else:
        runs = in_run_folders(listing.files, listing.passed)
        files = with_zips_opened([file for file in listing.files if file not in runs and may_be_data(file.name)])
        given = {file.location for file in listing.direct()}
        direct = [file for file in files if file.location in given]
    files = without_dataset_extras(files)
    direct = list(set(direct).intersection(files))
    files, direct = (sorted(group, key=lambda file: (file.path, file.members)) for group in (files, direct))

    if not any(_TABLE.search(file.base_name) for file in direct):
        if parallel := paired(direct, columns) or paired(files, columns):
            return Found(parallel, listing.by_glob)
        if kaldi := next((file for file in files if file.base_name == "wav.scp"), None):
            raise UsageError(
                f"{key}: {kaldi} is part of a Kaldi data folder, which is not read. Join wav.scp and text by their "
                "ids into a CSV file with the columns path and text, one clip to a row, and give that."
            )
        if transcripts := [file for file in files if folder_tables.is_transcript_list(file)]:
            return Found(transcripts, listing.by_glob)
        texts = [file for file in files if _MAYBE_TABLE.search(file.base_name)]
        if folders := folder_tables.class_folders(texts):
            return Found(list(folders), listing.by_glob, folders)
    tables, nested = tables_among(direct), tables_among(files)
    if not any(map(_names_training, tables)) and any(map(_names_training, nested)):
        tables = nested
    if not tables and listing.by_glob:  # a glob may match tables of any name
        tables = [member for file in direct for member in unzipped(file)] or nested
    if not tables and len({os.path.splitext(file.base_name)[1] for file in direct if not is_other_kind(file)}) == 1:
        tables = [file for file in direct if not is_other_kind(file)]
    if not tables:
        message = f"{key}: {path} holds no table file (CSV, TSV, JSON, JSON Lines, Parquet, Arrow, Excel or .smi)."
        if nested:
            deeper = os.path.join(path, *["*"] * len(parts(nested[0])))
            message += f" Name one of its subfolders, or read them all with {shlex.quote(f'{key}={deeper}')}."
        raise UsageError(message)
    return Found(tables, listing.by_glob)


def _with_other_sides(file: DataFile, key: str, columns: Sequence[str]) -> list[DataFile]:
    """Return a file of parallel text with those that lie beside it, and any other file as it is."""
    if _TABLE.search(file.base_name) or not (side := side_of(file, columns)):
        return [file]
    beside = [] if file.remote or file.members else list_files(str(file.path.parent), key, lambda *_: False).files
    others = [other for other in beside if (own := side_of(other, columns)) and own[1] == side[1] and own != side]
    return paired([file, *others], columns) or [file]


def tables_among(files: Sequence[DataFile]) -> list[DataFile]:
    """Pick tables by their extension. A .txt file counts only where there is no other table."""
    tables = [file for file in files if _TABLE.search(file.base_name)]
    if not tables:
        tables = [file for file in files if _MAYBE_TABLE.search(file.base_name)]
        splits = [file for file in files if split_named_by(file.base_name) is not None and not is_other_kind(file)]
        return splits if any(map(_names_training, splits)) and not any(map(_names_training, tables)) else tables
    # A split must not go missing for its extension, as news.test.annotated would beside news.dev.conll.
    stems = {file.base_name.split(".")[0] for file in tables if split_named_by(file.base_name) is not None}
    missing = {VAL, TEST} - {split_named_by(file.base_name) for file in tables}
    return [
        file
        for file in files
        if _TABLE.search(file.base_name)
        or (file.base_name.split(".")[0] in stems and split_named_by(file.base_name) in missing)
    ]


def find_texts(path: str, key: str) -> Found:
    """Find the files of a corpus, in all subfolders and zips."""
    listing = list_files(path, key)
    files = listing.files
    if not listing.one_file:
        files = texts_among(with_zips_opened(files), key, listing)
    elif not is_http(path) or files[0].name.lower().endswith(".zip"):  # looking into a download costs a request
        files = unzipped(files[0])
        files = texts_among(files, key, listing) if len(files) > 1 else files
    files = without_dataset_extras(files)
    require(files, f"{key}: there are no data files at {path}. Give a file, a folder, a glob, a URL or a hub id.")
    if is_http(path):
        return Found(files, listing.by_glob)
    files = sorted(files, key=parts)
    return Found(named_from_their_folder(files) if listing.by_glob else files, listing.by_glob)


def named_splits(
    val_path: str | None, test_path: str | None, key: str, find: Callable[[str, str], Found]
) -> dict[int, Found]:
    """Find the held-out files that the user named outright."""
    paths = {VAL: val_path, TEST: test_path}
    named = {}
    for split, path in paths.items():
        if path is not None:
            require(path, f"{key}.{PATH_KEYS[split]} is empty. Give it a value, or set it to null.")
            named[split] = find(path, f"{key}.{PATH_KEYS[split]}")
    if len(named) == 2 and (both := set(map(_identity, named[VAL].files)) & set(map(_identity, named[TEST].files))):
        raise UsageError(f"{key}.val_path and {key}.test_path both name {min(both)}. Give each its own files.")
    return named


def choose_files(found: Found, named: Mapping[int, Found], key: str, texts: bool = False) -> FilesBySplit:
    """Sort the files at `path` into splits. Files that were named as held out are taken from among them."""
    files = without_named(found.files, named, key)
    splits = sort_into_splits(files, key, by_glob=found.by_glob, texts=texts, named=named.keys())
    splits |= {split: own.files for split, own in named.items()}
    if TEST in named and not texts:
        # The labels that lie at `path` are those of its own test file, and of no other.
        own_test_file = set(map(_identity, named[TEST].files)) <= set(map(_identity, found.files))
        beside = list(filter(is_test_labels, named[TEST].files + (files if own_test_file else [])))
        rows = [file for file in named[TEST].files if not is_test_labels(file)]
        splits.pop(TEST_LABELS, None)
        if beside and rows:
            splits |= {TEST: rows, TEST_LABELS: beside}
    read = {file for own in splits.values() for file in own}
    if unread := [file.name for file in files if file not in read]:
        notice(f"{key}.path: not read, since they are not the train, validation or test files: {some_names(unread, 8)}")
    return dict(sorted(splits.items()))


def listed_files(path: str, names: Mapping[str, str | Sequence[str]], key: str) -> FilesBySplit:
    """Find the files that `KEY.files` lists for each split, by their names under `path`. A zip stands for its files."""
    listing = list_files(path, f"{key}.path")
    files = {file.name: file for file in listing.files}
    if listing.one_file:
        files = {file.name.removeprefix(f"{listing.files[0].name}/"): file for file in unzipped(listing.files[0])}

    def find(name: str) -> list[DataFile]:
        packed = [file for own, file in files.items() if own.startswith(f"{name}/") and file.members]
        if name not in files and not packed:
            raise UsageError(f"{key}.files: {path} holds no '{name}'. {nearest(name, list(files))}")
        return packed or unzipped(files[name])

    splits = {name: split for split, name in SPLIT_NAMES.items()} | {"val": VAL, "test_labels": TEST_LABELS}
    listed: FilesBySplit = {}
    for split, own in names.items():
        require(split in splits, f"{key}.files.{split} is no split. Use train, validation, test or test_labels.")
        found = [file for name in ([own] if isinstance(own, str) else own or []) for file in find(name)]
        if twice := [file.name for others in listed.values() for file in others if file in found]:
            raise UsageError(f"{key}.files lists {twice[0]} for two splits. Give each split its own files.")
        if found:
            listed.setdefault(splits[split], []).extend(found)
    require(TRAIN in listed, f"{key}.files lists nothing to train on. Set {key}.files.train.")
    return dict(sorted(listed.items()))


def without_named(files: Sequence[DataFile], named: Mapping[int, Found], key: str) -> list[DataFile]:
    """Keep the files that were named as held out from being trained on."""
    held_out = {_identity(file) for own in named.values() for file in own.files}
    rest = [file for file in files if not held_out or _identity(file) not in held_out]
    keys = " and ".join(f"{key}.{PATH_KEYS[split]}" for split in named)
    require(rest, f"Every file at {key}.path is held out by {keys}. Give {key}.path other files to train on.")
    return rest


def announce(splits: Mapping[int, Sequence[DataFile]], key: str) -> None:
    """Print the choice of files."""
    own = (
        f"{SPLIT_NAMES[split]}: {some_names(file.name for file in files)}" for split, files in sorted(splits.items())
    )
    notice(f"Files of {key} by split. {'; '.join(own)}")


def _identity(file: DataFile) -> str:
    return str(file) if file.remote else "/".join((os.path.realpath(file.location), *file.members))


def _names_training(file: DataFile) -> bool:
    return any(split_named_by(name) == TRAIN for name in parts(file))


def _has_tables_deeper(names: list[str], subfolders: list[str]) -> bool:
    """Tell whether to look into subfolders. Where the tables lie at the top, a million clips need not be listed."""
    has_table = any(_TABLE.search(DataFile(name).base_name) for name in names if may_be_data(name))
    return not has_table or any(split_named_by(name) == TRAIN for name in subfolders)
