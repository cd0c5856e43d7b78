"""The one rule that tells which of a data set's files are for training, validation and testing.

A split is named by a folder or a file. The name counts if it is the bare word (test/, dev.tsv, train-0003.parquet), or
if it lines up with the name of another split (hun_train.tsv and hun_dev.tsv). A word in a title does not count.
"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from runner.data.files.locate.listing import parts
from runner.data.files.open import DataFile
from runner.errors import UsageError, some_names

TRAIN, VAL, TEST = 0, 1, 2
TEST_LABELS = 3  # a file that holds the targets of the test file's rows, as on Kaggle
SPLIT_NAMES = {TRAIN: "train", VAL: "validation", TEST: "test", TEST_LABELS: "test labels"}
PATH_KEYS = {TRAIN: "path", VAL: "val_path", TEST: "test_path"}
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "testa"), VAL),
    **dict.fromkeys(("test", "testing", "testb"), TEST),
}
FilesBySplit = dict[int, list[DataFile]]

_FILLERS = {"set", "data", "dataset", "split", "part", "shard"}
_WORD = re.compile(r"(?:v|version|fold)[-_ ]?\d+|[^\W\d_]+|\d+")
_SHARD_COUNT = re.compile(r"-of-\d+(-[0-9a-f]{8,})?")
_EXTENSION = re.compile(r"\.([a-z][a-z0-9]*)$", re.I)
_VERSION = re.compile(r"raw|orig(inal)?|clean(ed)?|(un|pre)?(tokeni[sz]|process)ed|tok|old|(v|version)[-_ ]?\d+")
_PROSE = {"", "txt", "text", "md", "rst", "html", "tex"}
_Pattern = tuple[tuple[str, ...], tuple[str, ...]]  # the words before a split's word, and those after it
_BARE: _Pattern = ((), ())


class UnclearSplits(UsageError):
    """The names of the files can be read in more than one way."""


@dataclass(frozen=True)
class _Mark:
    """A split's word in one part of a file's path."""

    file: DataFile
    depth: int  # which part of the path
    split: int
    pattern: _Pattern
    alone: bool  # the word is the whole name

    @property
    def folder(self) -> tuple[str, ...]:
        return tuple(parts(self.file)[: self.depth])

    @property
    def path(self) -> str:
        return str(self.file).rsplit("/", len(parts(self.file)) - 1 - self.depth)[0]


def split_named_by(name: str) -> int | None:
    """Give the split whose word is in this name of a file or a folder, whether or not the word counts."""
    marks = _marks(DataFile(name), 0)
    return marks[0].split if marks else None


def is_test_labels(file: DataFile) -> bool:
    return _words(_stem_and_extension(file.base_name)[0]) == ["test", "labels"]


def sort_into_splits(
    files: Sequence[DataFile], key: str, *, by_glob: bool, texts: bool, named: Collection[int] = ()
) -> FilesBySplit:
    """Sort files into splits by their names. Those of no split are not in the result, and TRAIN may be missing.

    `key` is where the source's keys are in the config, such as "data". `texts` says that the files are a corpus, whose
    names may be titles. `named` has the splits whose files the user gave outright, which therefore cannot be unclear.
    """
    if len(files) < 2:
        return {TRAIN: list(files)}
    shared = len(os.path.commonprefix([parts(file)[:-1] for file in files]))
    marks = [mark for file in files if not is_test_labels(file) for mark in _marks(file, shared)]
    titles = texts and all(_stem_and_extension(file.base_name)[1] in _PROSE for file in files)

    def unclear(why: str, options: Sequence[_Mark] = marks) -> UnclearSplits:
        return UnclearSplits(f"{key}.path {why}. {_how_to_name(options, files, key, texts)}")

    chosen = _lined_up(marks, len(files), titles)
    counted = {mark.file for mark in chosen}
    found = {mark.split for mark in chosen}
    # A split's word that did not count must be in a title, or in a spare file beside that split's own.
    stray = [mark for mark in marks if mark.file not in counted and mark.split not in named]
    if any(mark.pattern == _BARE for mark in chosen):
        stray = [mark for mark in stray if mark.split not in found]
    if titles and _are_titles(stray, [file for file in files if file not in counted]):
        stray = []
    if not chosen and all(mark.split == TRAIN for mark in stray) and (by_glob or len({m.pattern for m in stray}) < 2):
        chosen, stray = stray, []
    if stray:
        names = some_names(dict.fromkeys(mark.file.name for mark in marks), 6)
        raise unclear(f"holds files whose names do not line up as the splits of one data set: {names}")

    splits: FilesBySplit = {}
    for split in sorted({mark.split for mark in chosen}):
        own = [mark for mark in chosen if mark.split == split]
        own = [mark for mark in own if mark.alone] or own
        splits[split] = list(dict.fromkeys(mark.file for mark in own))
        several = len({mark.folder for mark in own}) > 1 or _lines_up_within(own, marks)
        if several and split not in named and not (by_glob and found <= {split}):
            paths = some_names(dict.fromkeys("/".join(parts(mark.file)[: mark.depth + 1]) for mark in own))
            raise unclear(f"holds more than one data set, or version of one: {paths}")
    if TRAIN not in splits and (texts or not splits):
        unmarked = [file for file in files if file not in counted and not is_test_labels(file)]
        if not titles:
            marked = {mark.file for mark in marks}
            unmarked = [file for file in unmarked if file not in marked]
        splits = {TRAIN: unmarked, **splits} if unmarked else splits
    # A corpus may lack a training split, and its validation files then serve. Its test files do so only if alone.
    if TRAIN not in splits and (not texts or (named and VAL not in splits.keys() - set(named))):
        raise unclear(f"holds held-out files, but none that is named train: {some_names(f.name for f in files)}")
    for split in splits.keys() - set(named):
        if twins := _two_versions(splits[split], by_format=not texts, by_folder=not (texts or by_glob or chosen)):
            raise UnclearSplits(
                f"{key}.path holds both {twins[0].name} and {twins[1].name}, which look like two versions of the same "
                f"data. Pick one, as in {shlex.quote(f'{key}.path={twins[0]}')}, or a glob of its files, and name any "
                f"held-out files with {key}.val_path and {key}.test_path." + _how_to_pool(key, texts)
            )
    if TRAIN in splits and (pair := _train_and_held_out(splits[TRAIN])):
        example = " ".join(shlex.quote(f"{key}.{PATH_KEYS[split]}={file}") for split, file in pair.items())
        raise UnclearSplits(
            f"{key}.path holds {' and '.join(file.name for file in pair.values())}, which look like two splits. "
            f"Name each, as in: {example}" + _how_to_pool(key, texts)
        )
    if TEST in splits and not texts and (labels := [file for file in files if is_test_labels(file)]):
        splits[TEST_LABELS] = labels
    return splits


def _lined_up(marks: list[_Mark], file_count: int, titles: bool) -> list[_Mark]:
    """Give the marks that count, one a file: those of the only pattern that several splits share, or the bare ones."""
    splits_of: dict[_Pattern, set[int]] = defaultdict(set)
    for mark in marks:
        splits_of[mark.pattern].add(mark.split)
    shared = [pattern for pattern, splits in splits_of.items() if len(splits) > 1]
    pattern = _BARE if _BARE in shared or not shared else shared[0]
    chosen = [mark for mark in marks if mark.pattern == pattern]
    if not shared and titles and splits_of[_BARE] == {TRAIN} and 3 * len(chosen) < file_count:
        return []  # one train.txt among many texts is about trains
    if chosen and (shared or not titles):
        # A split that is still missing may have more words behind its own, as testset_w_refs has beside trainset.
        for split in {TRAIN, VAL, TEST} - splits_of[pattern]:
            longer = [mark for mark in marks if mark.split == split and mark.pattern[0] == pattern[0]]
            if len({mark.pattern for mark in longer}) == 1:
                chosen += longer
    outermost: dict[DataFile, _Mark] = {}
    for mark in sorted(chosen, key=lambda mark: mark.depth):
        outermost.setdefault(mark.file, mark)
    return list(outermost.values())


def _lines_up_within(own: list[_Mark], marks: list[_Mark]) -> bool:
    """Tell whether a split's folder is split again, as train/ is if it holds train.csv and test.csv."""
    depths = {mark.file: mark.depth for mark in own}
    inner = {m.split for m in marks if m.pattern == _BARE and m.depth > depths.get(m.file, m.depth)}
    return TRAIN in inner and len(inner) > 1


def _are_titles(marks: list[_Mark], files: list[DataFile]) -> bool:
    """Tell whether the names are titles: few hold a split's word, and none is another's with such a word added."""
    held_out = [mark for mark in marks if mark.split != TRAIN]
    if not held_out:
        return len({mark.file for mark in marks}) < len(files)
    stems = {tuple(_words(_stem_and_extension(file.base_name)[0])) for file in files}
    if any(mark.pattern[0] + mark.pattern[1] in stems for mark in held_out):
        return False
    ending_in_one = {mark.file for mark in marks if not mark.pattern[1]}
    return 2 * len(ending_in_one) < len(files) and len({mark.file for mark in marks}) < len(files)


def _two_versions(files: list[DataFile], by_format: bool, by_folder: bool) -> tuple[DataFile, DataFile] | None:
    """Find two files whose paths differ only in words such as raw or v2, in their format, or in their folder."""
    first: dict[object, tuple[DataFile, object]] = {}
    for file in files:
        stem, extension = _stem_and_extension(file.base_name)
        folder = _words(" ".join(parts(file)[:-1]))
        words = folder + _words(stem)
        subject = tuple(word for word in words if not _VERSION.fullmatch(word))
        views: list[tuple[object, object]] = [(subject, (words, by_format and extension))]
        if by_folder:  # folders that differ in a number alone, such as years, hold parts of one table
            views.append((file.base_name, [word for word in folder if not word.isdigit()]))
        for same, version in views:
            twin, its_version = first.setdefault(same, (file, version))
            if its_version != version:
                return twin, file
    return None


def _train_and_held_out(files: list[DataFile]) -> dict[int, DataFile] | None:
    """Find two names that line up by a split's word which is glued on or shortened, as in mytrain.csv or trn.csv."""
    by_name = {file.name.lower(): file for file in files}
    for name, file in by_name.items():
        if training := re.search("training|train|trn", name):
            for word, split in {**SPLIT_WORDS, "tst": TEST}.items():
                if split != TRAIN and (other := by_name.get(name.replace(training[0], word))):
                    return {TRAIN: file, split: other}
    return None


def _marks(file: DataFile, start: int) -> list[_Mark]:
    marks = []
    for depth, name in enumerate([*parts(file)[:-1], file.base_name][start:], start):
        stem = _stem_and_extension(name.removesuffix(".zip"))[0]
        words = [word for word in _words(stem) if word not in _FILLERS]
        plain = [word.removesuffix("set").removesuffix("data") for word in words]
        places = [place for place, word in enumerate(plain) if word in SPLIT_WORDS]
        if len({SPLIT_WORDS[plain[place]] for place in places}) == 1:
            before, after = words[: places[0]], [word for word in words[places[0] + 1 :] if not word.isdigit()]
            pattern = tuple(before), tuple(after)
            marks.append(_Mark(file, depth, SPLIT_WORDS[plain[places[0]]], pattern, len(_words(stem)) == 1))
    return marks


def _stem_and_extension(name: str) -> tuple[str, str]:
    found = _EXTENSION.search(name)
    if not found or found[1].lower() in SPLIT_WORDS:  # news.train has no extension
        return name, ""
    return name[: found.start()], found[1].lower()


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    return _WORD.findall(_SHARD_COUNT.sub("", spaced.lower()))


def _how_to_name(marks: Sequence[_Mark], files: Sequence[DataFile], key: str, texts: bool) -> str:
    """Offer settings that pick the first files of each split."""
    marked = {mark.file for mark in marks}
    paths = {TRAIN: str(next((file for file in files if file not in marked), "FILE"))}
    for split in PATH_KEYS:
        if own := [mark for mark in marks if mark.split == split]:
            alike = sorted({m.path for m in own if (m.folder, m.pattern) == (own[0].folder, own[0].pattern)})
            paths[split] = alike[0] if len(alike) == 1 else os.path.commonprefix(alike) + "*"
    example = " ".join(shlex.quote(f"{key}.{PATH_KEYS[split]}={path}") for split, path in paths.items())
    return (
        f"Name the files to train on with {key}.path, and the held-out ones with {key}.val_path and {key}.test_path. "
        f"Each takes a file, a folder or a glob, as in: {example}" + _how_to_pool(key, texts)
    )


def _how_to_pool(key: str, texts: bool) -> str:
    return f"\nIf they are all one corpus, set {key}.split=all." if texts else ""
