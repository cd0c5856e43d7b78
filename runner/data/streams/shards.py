"""Finds the files of a stream's sources. Unlike a table's, they are only listed, and may have any name."""

import glob
from collections.abc import Mapping
from pathlib import Path

from runner.console import notice
from runner.data.corpus import Origin
from runner.data.files import DataFile
from runner.data.files.in_memory import as_splits
from runner.data.files.locate.listing import is_http
from runner.data.files.locate.paths import (
    announce,
    choose_files,
    find_texts,
    listed_files,
    named_splits,
    without_named,
)
from runner.data.files.locate.split_names import SPLIT_NAMES, SPLIT_WORDS, TRAIN, FilesBySplit
from runner.data.rows.hub import HubData, is_hub_id
from runner.data.rows.location import from_python, settle
from runner.data.source import Source
from runner.errors import UsageError, nearest, require, some_names

_ALL_FILES = "all"

Places = dict[str, tuple[Origin, str]]  # by source: where it comes from, and its path or hub id


def find_shards(stream: Source, members: Mapping[str, Source]) -> tuple[Origin, dict[str, FilesBySplit]]:
    """Return the stream's origin, and the files of each of its sources. The built-in sample has none."""
    passed = from_python(stream.context.rows, stream.path, stream.origin)
    places: Places = {name: ("python", "data=") for name, own in members.items() if own.context.rows is not None}
    require(places or not passed, "data= is one corpus, so it cannot be this mixture. Use data=text.")
    given = {name: member.path for name, member in members.items() if member.path}
    local = {name: path for name, path in given.items() if stream.origin == "path" or not is_hub_id(path)}
    # Local files first: a mistake in them shows before the hub is asked anything.
    shards = {name: _files_at(members[name], "path", path) for name, path in local.items()}
    places |= {name: ("hub", path) for name, path in given.items() if name not in local}
    unplaced = [name for name in members if name not in given and name not in places]
    places |= _places_without_paths(stream, members, unplaced, typed_hub_id=bool(places))
    shards |= {name: _files_at(members[name], *place) for name, place in places.items()}
    from_hub = any(origin == "hub" for origin, _ in places.values())
    return "python" if passed else "hub" if from_hub else "path" if shards else "sample", shards


def _places_without_paths(
    stream: Source, members: Mapping[str, Source], names: list[str], typed_hub_id: bool
) -> Places:
    """Place these sources. Give nothing if the sample stands in, as it does for all sources or none."""
    places: Places = {}
    saved = None if typed_hub_id else stream.origin  # there a saved "hub" says nothing about the other sources
    fallback = stream.fallback if len(names) == len(members) else "error"
    folder = stream.path if stream.path_holds_sources else None
    for name in names:
        member, key = members[name], members[name].context.key
        how = f"Set {key}.path to a file, a folder, a glob, a URL or a hub id"
        how += f", or leave the source out with '~{key}'." if len(members) > 1 else "."
        is_cached = HubData(str(member.hub), member.subset).is_prepared
        origin, place = settle(stream.name, folder, member.hub, fallback, saved, how, is_cached)
        if origin == "sample":
            require(
                all(own.val_path is None and own.test_path is None for own in members.values()),
                f"val_path and test_path do not go with the built-in sample. {how}",
            )
            return {}
        if folder and not Path(place).expanduser().is_dir():
            raise UsageError(f"data.path: {place} is not a folder. For one source's file or hub id, set {key}.path.")
        places[name] = origin, _inside(place, name, key) if origin == "path" and key != "data" else place
    return places


def _inside(folder: str, name: str, key: str) -> str:
    entry = Path(folder, name).expanduser()
    if entry.exists():
        return str(entry)
    if glob.glob(pattern := f"{glob.escape(str(entry))}.*"):
        return pattern
    raise UsageError(f"{folder} holds no file or folder named {name}. Add one, or set {key}.path.")


def _files_at(source: Source, origin: Origin, place: str) -> FilesBySplit:
    key = source.context.key
    named = named_splits(source.val_path, source.test_path, key, find_texts)
    # Beside `hub`, a subset is part of the address that the path replaces.
    if origin != "hub" and (source.revision or (source.subset and not source.hub)):
        unused = "revision" if source.revision else "subset"
        raise UsageError(f"{key}.{unused} is for the hub, and this source is read from files. Remove it.")
    require(origin == "path" or not source.files, f"{key}.files names files at {key}.path, which is not set so.")
    if origin == "hub":
        offered = HubData(place, source.subset, source.revision, key).list_splits()
    elif origin == "python":
        offered = {split: rows.shards() for split, rows in as_splits(source.context.rows).items()}
    elif not source.files and (is_http(place) or source.split == _ALL_FILES):
        offered = {_ALL_FILES if source.split == _ALL_FILES else "train": find_texts(place, f"{key}.path").files}
    else:
        if source.files:
            found = listed_files(place, source.files, key)
        else:
            found = choose_files(find_texts(place, f"{key}.path"), named, key, texts=True)
        offered = {SPLIT_NAMES[split]: files for split, files in found.items() if split not in named}
    splits = _chosen(offered, source.split, key) | {split: own.files for split, own in named.items()}
    splits[TRAIN] = without_named(splits[TRAIN], named, key)
    announce(splits, key)
    return dict(sorted(splits.items()))


def _chosen(offered: dict[str, list[DataFile]], train_on: str | None, key: str) -> FilesBySplit:
    """Pick the split to train on from those that the data offers, and hold out its validation and test splits."""
    if train_on is None:
        train_on = next((name for name in ("train", "validation", "test") if name in offered), None)
        if train_on is None:
            raise UsageError(
                f"{key} has no train split. Set {key}.split to one of: {', '.join(offered) or _ALL_FILES}."
            )
        if train_on != "train":
            names = some_names(file.name for file in offered[train_on])
            notice(f"{key} has no train split, so its {train_on} split is trained on: {names}.")
    elif train_on not in offered:
        raise UsageError(f"{key}.split: there is no split '{train_on}'. {nearest(train_on, offered)}")
    chosen = {TRAIN: offered[train_on]}
    for name, files in offered.items():
        if name != train_on and name in SPLIT_WORDS:
            chosen.setdefault(SPLIT_WORDS[name], files)
    return chosen
