"""Text for language models: `Text` is one corpus and `TextMix` several. Here their settings become lists of files."""

import glob
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from runner.console import notice
from runner.data.corpus import Corpus
from runner.data.files import ReadOptions, format_1
from runner.data.files.locate.listing import check_url, is_http
from runner.data.files.locate.paths import announce, choose_files, find_texts, named_splits, without_named
from runner.data.files.locate.split_names import PATH_KEYS, SPLIT_NAMES, SPLIT_WORDS, TRAIN, FilesBySplit
from runner.data.files.objects import as_splits
from runner.data.files.request import Unit
from runner.data.files.transport import RetryPolicy
from runner.data.sources.hub import HubData
from runner.data.sources.origin import Origin, from_python, is_hub_id, settle
from runner.data.streams.formats import Reader
from runner.data.streams.settings import OnEnd, TextSettings
from runner.data.streams.text_corpus import Located, Splits, open_text
from runner.errors import UsageError, nearest, require, some_names

_OWN = "text"
_ALL_FILES = "all"


@dataclass(kw_only=True)
class _Files(ReadOptions):
    path: str | None = None  # a file, a folder, a glob, a URL or a hub id
    val_path: str | None = None
    test_path: str | None = None
    hub: str | None = None  # the hub id to use when there is no path
    subset: str | None = None  # what the hub calls a configuration's name
    revision: str | None = None
    split: str | None = None  # the one to train on; "all" takes every file at `path`
    text: str | int | list[str | int] | None = None
    unit: Unit | None = None  # what a row of plain text is; a line if unset
    weight: float = 1.0


@dataclass(kw_only=True)
class TextSource(_Files):
    on_end: OnEnd | None = None


@dataclass(kw_only=True)
class TextMix(TextSettings):
    path: str | None = None  # a folder that holds a file or a folder named after each source
    sources: dict[str, TextSource] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sources = self._sources()
        self.check({name: source.weight for name, source in sources.items()})
        for name, source in sources.items():
            key = self._key(name)
            for path_key in PATH_KEYS.values():
                check_url(getattr(source, path_key), f"{key}.{path_key}")
            if source.path and self.origin == "sample":
                raise UsageError(f"data.origin=sample does not go with {key}.path. Remove one of them.")
            if source.path == "" or source.text == []:
                raise UsageError(f"{key}.{'text' if source.text == [] else 'path'} is empty. Give it a value.")
            try:
                ReadOptions.of(source)
            except UsageError as error:
                raise UsageError(str(error).replace("data.", f"{key}.", 1)) from None
        if self._root() and all(source.path for source in sources.values()):
            raise UsageError("data.path cannot apply: every source has a path of its own. Remove it.")

    def open(self) -> Corpus:
        sources = self._sources()
        passed = from_python(self.context.rows, self.path, self.origin)
        require(not passed or _OWN in sources, "data= is one corpus, so it cannot be this mixture. Use data=text.")
        given = {name: source.path for name, source in sources.items() if source.path}
        local = {name: path for name, path in given.items() if self.origin == "path" or not is_hub_id(path)}
        # Local files first: a mistake in them shows before the hub is asked anything.
        splits = {name: self._splits(name, "path", path) for name, path in local.items()}
        places: dict[str, tuple[Origin, str]] = {
            name: ("hub", path) for name, path in given.items() if name not in local
        }
        if passed:
            places[_OWN] = "python", "data="
        unplaced = [name for name in sources if name not in given and name not in places]
        places |= self._places_of(unplaced, typed_hub_id=bool(places))
        splits |= {name: self._splits(name, *place) for name, place in places.items()}
        located = [
            Located(self._reader(name), splits.get(name, {}), source.weight, source.on_end or self.on_end)
            for name, source in sources.items()
        ]
        from_hub = any(origin == "hub" for origin, _ in places.values())
        return open_text(self, located, "python" if passed else "hub" if from_hub else "path" if splits else "sample")

    def _sources(self) -> dict[str, TextSource]:
        return self.sources

    def _key(self, name: str) -> str:
        return f"data.sources.{name}"

    def _root(self) -> str | None:
        return self.path

    def _places_of(self, names: list[str], typed_hub_id: bool) -> dict[str, tuple[Origin, str]]:
        """Place the sources without a path. Give nothing if the sample stands in, as it does for all or none."""
        sources = self._sources()
        places: dict[str, tuple[Origin, str]] = {}
        saved = None if typed_hub_id else self.origin  # there a saved "hub" says nothing about the other sources
        fallback: Literal["sample", "error"] = self.fallback if len(names) == len(sources) else "error"
        for name in names:
            key = self._key(name)
            how = f"Set {key}.path to a file, a folder, a glob, a URL or a hub id"
            how += f", or leave the source out with '~{key}'." if len(sources) > 1 else "."
            copy = HubData(str(sources[name].hub), sources[name].subset)
            origin, place = settle(self.name, self._root(), sources[name].hub, fallback, saved, how, copy.is_prepared)
            if origin == "sample":
                require(
                    all(source.val_path is None and source.test_path is None for source in sources.values()),
                    f"val_path and test_path do not go with the built-in sample. {how}",
                )
                return {}
            if self._root() and not Path(place).expanduser().is_dir():
                raise UsageError(
                    f"data.path: {place} is not a folder. For one source's file or hub id, set {key}.path."
                )
            places[name] = origin, self._inside(place, name) if origin == "path" else place
        return places

    def _inside(self, folder: str, name: str) -> str:
        entry = Path(folder, name).expanduser()
        if entry.exists():
            return str(entry)
        if glob.glob(pattern := f"{glob.escape(str(entry))}.*"):
            return pattern
        raise UsageError(f"{folder} holds no file or folder named {name}. Add one, or set {self._key(name)}.path.")

    def _splits(self, name: str, origin: Origin, place: str) -> Splits:
        """Find a source's files for "train", and for "validation" and "test" where it has any."""
        source, key = self._sources()[name], self._key(name)
        named = named_splits(source.val_path, source.test_path, key, find_texts)
        # Beside `hub`, a subset is part of the address that the path replaces.
        if origin != "hub" and (source.revision or (source.subset and not source.hub)):
            unused = "revision" if source.revision else "subset"
            raise UsageError(f"{key}.{unused} is for the hub, and this source is read from files. Remove it.")
        if origin == "hub":
            offered = HubData(place, source.subset, source.revision, key).list_splits()
        elif origin == "python":
            offered = {split: rows.shards() for split, rows in as_splits(self.context.rows).items()}
        elif is_http(place) or (source.split == _ALL_FILES and self.context.format > 1):
            offered = {source.split if source.split == _ALL_FILES else "train": find_texts(place, f"{key}.path").files}
        else:
            if self.context.format == 1 and not named:
                found = format_1.text_splits(place, f"{key}.path")
            else:
                found = choose_files(find_texts(place, f"{key}.path"), named, key, texts=True)
            offered = {SPLIT_NAMES[split]: files for split, files in found.items() if split not in named}
        splits = _chosen(offered, source.split, key) | {split: own.files for split, own in named.items()}
        splits[TRAIN] = without_named(splits[TRAIN], named, key)
        announce(splits, key)
        return {SPLIT_NAMES[split]: files for split, files in sorted(splits.items())}

    def _reader(self, name: str) -> Reader:
        source = self._sources()[name]
        columns = () if source.text is None else tuple(source.text) if isinstance(source.text, list) else (source.text,)
        options, retry = ReadOptions.of(source), RetryPolicy(self.retries, self.retry_wait_s)
        return Reader(name, self._key(name), columns, source.unit, options, retry, self.context.format)


def _chosen(offered: Splits, train_on: str | None, key: str) -> FilesBySplit:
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


@dataclass(kw_only=True)
class Text(TextMix, _Files):
    """One source, `text`, whose keys are directly under `data`. More may stand beside it, or in its place."""

    def _sources(self) -> dict[str, TextSource]:
        own = TextSource(**{setting.name: getattr(self, setting.name) for setting in fields(_Files)})
        if _OWN in self.sources:
            raise UsageError(f"data.sources.{_OWN}: that is the name of the source at data.path. Choose another.")
        if self.sources and not (own.path or own.hub or self.context.rows is not None):
            for key in fields(_Files):
                if getattr(own, key.name) != key.default:
                    raise UsageError(f"data.{key.name} needs data.path. Set data.sources.NAME.{key.name} instead.")
            return self.sources
        return {_OWN: own, **self.sources}

    def _key(self, name: str) -> str:
        return "data" if name == _OWN else super()._key(name)

    def _root(self) -> None:
        return None

    def _inside(self, folder: str, name: str) -> str:
        return folder if name == _OWN else super()._inside(folder, name)
