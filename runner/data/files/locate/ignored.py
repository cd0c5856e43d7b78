"""Tells a folder's data from the other things that lie in it. Among many files, only the names can tell."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from runner.console import notice
from runner.data.files.locate.listing import Listing, parts, zip_members
from runner.data.files.open import DataFile
from runner.errors import UsageError, some_names
from runner.runs.folder import MODEL_FACTS, MODEL_WEIGHTS, SWEEP_FILE

_NEVER_DATA = re.compile(
    r"\.(?!\.?$)|__MACOSX$|_SUCCESS$|(read_?me|licen[cs]e|changelog)(\.|$)|thumbs\.db$|desktop\.ini$"
    r"|(dataset[-_](infos?|metadata|dict)|datapackage)\.json$",
    re.I,
)
_OFFICE_LOCK = "~$"
_SCRIPTS = "scripts"
_NOT_TEXTS = {
    "backups": r".*(~|\.(bak|backup|old|orig|swp|tmp|part|crdownload))|#.*#|.*( - copy| copy)( \(?\d+\)?)?\.\w+",
    "lock files": r"~\$.*|.*\.(lock|lck|pid)",
    "pictures": r".*\.(png|jpe?g|gif|bmp|tiff?|webp|svg|ico|heic)",
    "sound and video": r".*\.(wav|flac|mp3|ogg|opus|m4a|mp4|mov|avi|mkv|webm)",
    "checksums": r".*\.(md5|sha\d*|sfv|sig)(sums?)?(\.txt)?|(md5|sha\d*|check)sums?(\.\w+)?",
    "programs and models": r".*\.(pyc|so|dll|exe|ckpt|pt|pth|safetensors|pkl|npy|npz)",
    _SCRIPTS: r".*\.(py|ipynb|sh|bash|bat|ps1|pl|r|js|ya?ml|toml|cfg|ini)|makefile|dockerfile|requirements\.txt",
}
_KIND_OF_OTHER_FILE = re.compile("|".join(f"(?P<kind{n}>{names})" for n, names in enumerate(_NOT_TEXTS.values())), re.I)
_RUN_FILES = (
    *({"config.yaml", other} for other in ("results.json", "metrics.jsonl", ".lock")),
    {SWEEP_FILE},
    {MODEL_FACTS, MODEL_WEIGHTS},
)
_TOOL_FOLDERS = {"wandb", "lightning_logs", "__pycache__", "node_modules", "site-packages"}


def may_be_data(name: str) -> bool:
    """Rule out hidden files, READMEs and the like, also where they are a folder on the way to the file."""
    return not any(_NEVER_DATA.match(part) or part.startswith(_OFFICE_LOCK) for part in name.split("/"))


def is_other_kind(file: DataFile) -> bool:
    """Tell whether a file's name is that of a picture, a clip, a script or the like."""
    return bool(_KIND_OF_OTHER_FILE.fullmatch(file.base_name))


def in_run_folders(files: Sequence[DataFile], passed: Sequence[DataFile] = ()) -> dict[DataFile, str]:
    """Give each file that a run or a tool wrote the name of the outermost such folder that it is in.

    `passed` are other files of the same folders. A glob that matches nothing else asks for the runs' files.
    """
    names_in: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for file in (*files, *passed):
        names_in[tuple(parts(file)[:-1])].add(parts(file)[-1])
    runs = {folder for folder, names in names_in.items() if any(own <= names for own in _RUN_FILES)}
    inside = {}
    for file in files:
        folders = (tuple(parts(file)[:depth]) for depth in range(1, len(parts(file))))
        if run := next((folder for folder in folders if folder in runs or folder[-1] in _TOOL_FOLDERS), None):
            inside[file] = "/".join(run)
    return inside if len(inside) < len(files) or len(files) == len(passed) else {}


def texts_among(files: Sequence[DataFile], key: str, listing: Listing) -> list[DataFile]:
    """Keep the files that may hold text to train on, and say what was left out."""
    runs = in_run_folders(files, listing.passed)
    kept = []
    left_out: dict[str, list[DataFile]] = defaultdict(list)
    for file in files:
        if file in runs or not may_be_data(file.name.replace(_OFFICE_LOCK, "")):
            continue
        if found := _KIND_OF_OTHER_FILE.fullmatch(parts(file)[-1]):
            left_out[list(_NOT_TEXTS)[int(str(found.lastgroup).removeprefix("kind"))]].append(file)
        else:
            kept.append(file)
    kept = kept or left_out.pop(_SCRIPTS, [])  # where there is nothing else, the code is the corpus
    names = {
        "folders of runs and tools": list(dict.fromkeys(runs.values())),
        "links to folders already read": listing.loops,
    }
    names |= {kind: [file.name for file in own] for kind, own in left_out.items()}
    if listed := [f"{kind} ({some_names(own)})" for kind, own in names.items() if own]:
        notice(f"{key}: left out, since they are not data: {'; '.join(listed)}.")
    return kept


def without_dataset_extras(files: Sequence[DataFile]) -> list[DataFile]:
    """In a folder that `save_to_disk` wrote, keep only the shards that its state.json lists.

    Beside them may lie the shards of an earlier save, and the cache files of `map` and `shuffle`.
    """
    with_shards = {tuple(parts(file)[:-1]) for file in files if file.name.endswith(".arrow")}
    listed: dict[tuple[str, ...], set[str]] = {}
    for file in files:
        if file.base_name == "state.json" and (folder := tuple(parts(file)[:-1])) in with_shards:
            with file.open() as stream, suppress(KeyError, TypeError, ValueError):  # another program's state.json
                listed[folder] = {shard["filename"] for shard in json.load(stream)["_data_files"]}
            present = {other.base_name for other in files if tuple(parts(other)[:-1]) == folder}
            if missing := listed.get(folder, set()) - present:
                raise UsageError(f"{file} lists {min(missing)}, which is missing. Copy or save the data set again.")
    return [file for file in files if file.base_name in listed.get(tuple(parts(file)[:-1]), {file.base_name})]


def with_zips_opened(files: Sequence[DataFile]) -> list[DataFile]:
    """Put each zip's members in its place, and leave out a packed copy of a file that lies beside it."""
    zips = [file for file in files if file.name.lower().endswith(".zip") and may_be_data(file.name)]
    plain = {file.name for file in files if parts(file)[-1] == file.base_name}

    def is_copy(file: DataFile, *names: str) -> bool:
        return any("/".join([*parts(file)[:-1], name]) in plain for name in names)

    kept = [file for file in files if file.name in plain or not (file in zips or is_copy(file, file.base_name))]
    for archive in zips:
        for member in unzipped(archive):
            inner = member.name.removeprefix(f"{archive.name}/")
            if not is_copy(archive, member.base_name, inner, f"{archive.base_name}/{inner}"):
                kept.append(member)
    return kept


def unzipped(file: DataFile) -> list[DataFile]:
    """Give the files in a zip, or any other file as it is. The content tells which it is."""
    members = zip_members(file)
    if members is None:
        return [file]
    members = [member for member in members if may_be_data(member.name.removeprefix(f"{file.name}/"))]
    return unzipped(members[0]) if len(members) == 1 else with_zips_opened(members)


def named_from_their_folder(files: Sequence[DataFile]) -> list[DataFile]:
    """Name files from the deepest folder that holds them all."""
    shared = len(os.path.commonprefix([parts(file)[:-1] for file in files]))
    return [replace(file, name="/".join(parts(file)[shared:])) for file in files]
