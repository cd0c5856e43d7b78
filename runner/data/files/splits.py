"""Which of a data set's files are for training, validation and testing."""

import re
from collections import defaultdict
from collections.abc import Sequence

from runner.console import notice
from runner.data.files import TableFile
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError

_SPLIT_WORDS = {"train": TRAIN, "training": TRAIN, "test": TEST} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), VAL
)
TEST_LABELS = 3


def sort_into_splits(files: Sequence[TableFile]) -> dict[int, list[TableFile]]:
    """Files named train, validation and test are official splits. Any others together are one table."""
    named: dict[int, list[TableFile]] = defaultdict(list)
    exactly: dict[int, list[TableFile]] = defaultdict(list)
    for file in files:
        words = re.findall(r"[a-z]+|\d+", file.name.lower().rsplit(".", 1)[0])
        splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if words == ["test", "labels"]:
            named[TEST_LABELS].append(file)
        elif len(splits) == 1:
            (exactly if len(words) == 1 else named)[splits.pop()].append(file)
    by_split = dict(sorted({**named, **exactly}.items()))
    if len(files) == 1 or not by_split:
        if len(files) > 1:
            notice(f"Reading {len(files)} files as one table: {', '.join(file.name for file in files[:5])}")
        return {TRAIN: list(files)}
    if TRAIN not in by_split:
        raise UsageError(
            f"data.path holds {', '.join(file.name for file in files[:8])}: a held-out file, but none named train. "
            "Name the training file train, or point data.path at one file."
        )
    for several in exactly.values():
        if len(several) > 1:
            raise UsageError(f"data.path holds both {several[0]} and {several[1]}. Keep one, or use a glob.")
    if unread := [file.name for file in files if not any(file in each for each in by_split.values())]:
        notice(f"Not read, since they are not the train, validation or test file: {', '.join(unread[:8])}")
    return by_split
