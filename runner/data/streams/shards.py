"""From a file, a folder, a glob, a URL or a hub id to the files of each split."""

import glob
import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from runner.console import notice
from runner.data.files import DataFile
from runner.errors import RunError, UsageError, nearest

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\..*)?|thumbs\.db|desktop\.ini|_success", re.I)
_SECRET = re.compile(r"token|key|sig|secret|passw|credential|auth", re.I)
_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


Splits = dict[str, list[DataFile]]


def is_url(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def check_url(url: str, key: str) -> None:
    try:
        parts = urlsplit(url)
        valid = bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(f"{key} is not a valid URL. Write it as https://host/file.")
    if "@" in parts.netloc or any(_SECRET.search(name) for name, _ in parse_qsl(parts.query)):
        raise UsageError(
            f"{key} holds a login or a key, which would be saved with the run's config. "
            "Put the login in ~/.netrc, or download the file."
        )


def url_splits(url: str) -> Splits:
    """`part-{00..15}.gz` stands for 16 files."""
    urls = [url]
    if found := _NUMBER_RANGE.search(url):
        numbers = range(int(found[1]), int(found[2]) + 1)
        urls = [url.replace(found[0], str(number).zfill(len(found[1]))) for number in numbers] or urls
    return {"train": [DataFile(each, urlsplit(each).path.rpartition("/")[2]) for each in urls]}


def local_splits(path: str, key: str) -> Splits:
    """A file is trained on whatever its name. Among several, the names tell the splits."""
    place = Path(path).expanduser()
    matches = [place] if place.exists() else [Path(each) for each in glob.glob(str(place), recursive=True)]
    files = [place] if place.is_file() else sorted({file for match in matches for file in _data_files(match)})
    if not files:
        raise UsageError(f"{key}: there are no data files at {path}. Give a file, a folder, a glob, a URL or a hub id.")
    root = place if place.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
    named: dict[str | None, list[DataFile]] = {}
    for file in files:
        name = file.relative_to(root).as_posix()
        split = _split_named_in(name) if len(files) > 1 else None
        named.setdefault(split, []).append(DataFile(str(file), name, file.stat().st_size))
    if "train" in named and None in named:
        notice(f"{key}: left out, as their names give no split while others say train: {listed(named[None])}.")
    splits = {split: shards for split, shards in named.items() if split}
    return {"train": named[None], **splits} if None in named else splits


def _data_files(place: Path) -> list[Path]:
    if place.is_dir():
        return [file for each in place.iterdir() if each.name[0] != "." for file in _data_files(each)]
    return [place] if place.is_file() and not _NOT_DATA.fullmatch(place.name) else []


def _split_named_in(name: str) -> str | None:
    # The last such word decides: in train_data/test.txt it is test.
    for word in reversed(re.findall("[a-z]+", name.lower())):
        for split, words in _SPLIT_WORDS.items():
            if word in words:
                return split
    return None


def hub_splits(hub_id: str, subset: str | None, revision: str | None, key: str) -> Splits:
    """`datasets` reads the data set's card, and pins its files to a commit."""
    import datasets

    try:
        files = datasets.load_dataset_builder(hub_id, name=subset, revision=revision).config.data_files
    except (FileNotFoundError, ValueError) as error:
        raise UsageError(
            f"{key}: the hub does not serve {hub_id} as asked. Check {key}.subset, {key}.revision and, "
            f"for gated data, HF_TOKEN. It says: {str(error).strip()}"
        ) from None
    except Exception as error:  # each release of the hub's client has other classes for a failed connection
        raise RunError(
            f"{key}: the files of {hub_id} could not be listed ({type(error).__name__}). "
            f"Try again, or set {key}.path to a local copy."
        ) from None
    return {
        str(split): [DataFile(str(url), str(url).rpartition("@")[2]) for url in urls] for split, urls in files.items()
    }


def choose_splits(splits: Splits, train_on: str | None, key: str) -> Splits:
    """The files for `train`, and for `validation` and `test` where there are any."""
    if train_on is None:
        train_on = next((each for each in ("train", "validation", "test") if each in splits), None)
        if train_on is None:
            raise UsageError(f"{key} has no train split. Set {key}.split to one of: {', '.join(splits)}.")
        if train_on != "train":
            notice(f"{key} has no train split, so its {train_on} split is trained on: {listed(splits[train_on])}.")
    elif train_on not in splits:
        raise UsageError(f"{key}.split: there is no split '{train_on}'. {nearest(train_on, splits)}")
    chosen = {"train": splits[train_on]}
    for split in "validation", "test":
        if names := [name for name in splits if name != train_on and name in _SPLIT_WORDS[split]]:
            chosen[split] = splits[names[0]]
    return chosen


def listed(shards: list[DataFile]) -> str:
    return ", ".join(shard.name for shard in shards[:3]) + (f" and {len(shards) - 3} more" if len(shards) > 3 else "")
