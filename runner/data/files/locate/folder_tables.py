"""Data sets that are a tree of small files instead of a table. Each is written out as a table, and read like one."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from runner.console import notice
from runner.data.files.decoding import utf8_blocks
from runner.data.files.locate.listing import parts
from runner.data.files.locate.split_names import split_named_by
from runner.data.files.open import DataFile
from runner.data.files.request import ReadOptions, Request
from runner.errors import some_names

_UNLABELLED = re.compile(r"unsup(ervised)?|unlabell?ed", re.I)


def class_folders(texts: Sequence[DataFile]) -> dict[DataFile, list[DataFile]]:
    """Recognise a folder a class, as in neg/1.txt or train/neg/1.txt. Any other tree gives an empty result.

    The texts are given by the folder that holds their classes' folders, which is what can name a split.
    """
    if not texts:
        return {}
    depth, count = Counter(len(parts(file)) for file in texts).most_common(1)[0]
    texts_of_classes = [file for file in texts if len(parts(file)) == depth]
    classes = {parts(file)[-2] for file in texts_of_classes} if depth > 1 else set()
    names = {file.base_name for file in texts_of_classes}
    # In train/1.txt and in en/train.txt the folders are no classes.
    only_splits = any(all(split_named_by(name) is not None for name in level) for level in (classes, names))
    if len(classes) < 2 or 3 * count <= 2 * len(texts) or only_splits:
        return {}
    folders: dict[DataFile, list[DataFile]] = defaultdict(list)
    for file in texts_of_classes:
        folders[DataFile(str(file).rsplit("/", 2)[0], "/".join(parts(file)[:-2]))].append(file)
    return dict(folders)


def class_table(texts: Sequence[DataFile], encoding: str | None, table: Path) -> DataFile:
    """Write a row for each file, with the columns `text`, `label` (the name of its folder) and `id`."""
    unlabelled = {parts(file)[-2] for file in texts if _UNLABELLED.fullmatch(parts(file)[-2])}
    if unlabelled:
        notice(f"Left out, since its texts have no class: the folder {some_names(sorted(unlabelled))}.")
    labelled = [file for file in texts if parts(file)[-2] not in unlabelled]
    rows = (
        {"text": text.strip(), "label": parts(file)[-2], "id": "/".join(parts(file)[-2:])}
        for file, text in zip(labelled, _decoded(labelled, encoding), strict=True)
    )
    return _write(rows, table)


def is_transcript_list(file: DataFile) -> bool:
    """Recognise LibriSpeech's layout, where a list of `ID WORDS` lines lies beside the clips that it names."""
    return file.base_name.lower().endswith(".trans.txt")


def transcript_table(lists: Sequence[DataFile], encoding: str | None, table: Path) -> tuple[DataFile, Path]:
    """Write the columns `path`, `text`, `speaker` and `id`. Also give the folder that the paths start from."""
    root = Path(os.path.commonpath([file.path.parent for file in lists]))

    def rows() -> Iterator[dict[str, str]]:
        for file, text in zip(lists, _decoded(lists, encoding), strict=True):
            for line in filter(str.strip, text.split("\n")):
                clip, *words = line.split()
                path = (file.path.parent / clip).relative_to(root).as_posix()
                yield {"path": path, "text": " ".join(words), "speaker": clip.partition("-")[0], "id": clip}

    return _write(rows(), table), root


def _decoded(files: Sequence[DataFile], encoding: str | None) -> Iterator[str]:
    notices: list[str] = []
    for file in files:
        yield b"".join(utf8_blocks(Request(file, None, ReadOptions(encoding=encoding), notices=notices))).decode()
    if notices:
        notice(notices[0] + (f" There are {len(notices) - 1:,} more such files." if len(notices) > 1 else ""))


def _write(rows: Iterable[dict[str, str]], table: Path) -> DataFile:
    # JSON's escapes are ASCII, so the table reads the same under the user's data.encoding, which was for the texts.
    with table.open("w", encoding="ascii") as output:
        output.writelines(json.dumps(row) + "\n" for row in rows)
    return DataFile(str(table))
