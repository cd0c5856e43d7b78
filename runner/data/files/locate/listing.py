"""Lists the files at a path: a file, a folder, a zip or a glob, on this machine or behind a URL."""

import glob
import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from runner.data.files import limits
from runner.data.files.open import ZIP_MAGIC, DataFile
from runner.data.files.transport import Unreadable, is_remote
from runner.errors import UsageError, nearest, require

_ESCAPED = re.compile(r"\[([*?[])\]")  # as glob.escape writes them
_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_INSIDE_ZIP = re.compile(r"(https?://[^/]+/[^?#]*?\.zip)/([^?#]+)(.*)", re.I)
_SECRET = re.compile(r"token|key|sig|secret|passw|credential|auth", re.I)
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}


@dataclass(frozen=True)
class Listing:
    """The files at a path. Each one's `name` is its path from the folder that was given, or that the glob starts in."""

    files: list[DataFile]
    one_file: bool = False  # the path names the file itself, so it is read whatever it is called
    by_glob: bool = False
    depth: int | None = None  # how many parts a name has that the path gives directly; None for any number
    loops: tuple[str, ...] = ()  # links to a folder that had been listed already
    passed: Sequence[DataFile] = ()  # every file in the folders that were looked into, also where a glob leaves it out

    def direct(self) -> list[DataFile]:
        """Give the files that are not in a subfolder of what the path names."""
        return [file for file in self.files if self.depth is None or len(parts(file)) <= self.depth]


def parts(file: DataFile) -> list[str]:
    return file.name.split("/")


def is_http(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def check_url(path: str | None, key: str) -> None:
    """Refuse a URL that is malformed, or that would put a secret into the run's saved config."""
    if not path or not is_remote(path):
        return
    try:
        url = urlsplit(path)
        valid = not is_http(path) or (bool(url.hostname) and url.port != 0)
    except ValueError:
        valid = False
    require(valid, f"{key} is not a valid URL. Write it as https://host/file.")
    has_login = "@" in url.netloc and (is_http(path) or ":" in url.netloc.rpartition("@")[0])
    require(
        not has_login and not any(_SECRET.search(name) for name, _ in parse_qsl(url.query)),
        f"{key} holds a login or a key, which would be saved with the run's config. "
        "Put the login in ~/.netrc, or download the file.",
    )


def list_files(path: str, key: str, look_deeper: Callable[[list[str], list[str]], bool] | None = None) -> Listing:
    """List what `path` names. The path may go on inside a zip, as in download.zip/raw.

    `look_deeper` gets the names of a folder's own files and subfolders, and can spare the walk through the latter.
    """
    if is_http(path):  # a web server lists nothing
        if (inside := _INSIDE_ZIP.fullmatch(path)) and not _is_served(_numbered(path, key)[0]):
            return _list_inside(DataFile(inside[1] + inside[3]), inside[2].rstrip("/").split("/"), path, key)
        urls = _numbered(path, key)
        return Listing([DataFile(url) for url in urls], one_file=len(urls) == 1, by_glob=len(urls) > 1)
    import fsspec

    try:
        if is_remote(path):
            filesystem, inner = fsspec.url_to_fs(path)
        else:
            filesystem, inner = fsspec.filesystem("file"), str(Path(os.path.expanduser(path)).absolute())
        return _list(filesystem, inner, path, key, look_deeper)
    except (ImportError, ValueError, OSError) as error:  # fsspec's message names a plugin that has to be installed
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise UsageError(f"{key}: {path} cannot be read: {reason}.") from None


def _list(filesystem: Any, inner: str, path: str, key: str, look_deeper: Callable[..., bool] | None) -> Listing:
    location = filesystem.unstrip_protocol if is_remote(path) else str
    start, pattern = _existing_start(filesystem, inner)
    loops: list[str] = []

    def walk(folder: str, above: list[str], seen: set[str]) -> Iterator[DataFile]:
        entries = _entries(filesystem, folder)
        subfolders = sorted(name for name, entry in entries.items() if entry["type"] == "directory")
        names = [name for name, entry in entries.items() if entry["type"] == "file"]
        for name in names:
            yield DataFile(location(entries[name]["name"]), "/".join([*above, name]), entries[name]["size"])
        if not pattern and not above and look_deeper and not look_deeper(names, subfolders):
            return
        # Real folders come first, so that a link to one of them is what is left out.
        for name in sorted(subfolders, key=lambda name: bool(entries[name].get("islink"))):
            if name.startswith(".") or not _matches([*above, name], pattern, so_far=True):
                continue
            real = entries[name]["name"] if is_remote(path) else os.path.realpath(entries[name]["name"])
            if real in seen or real_start.startswith(f"{real.rstrip('/')}/"):
                loops.append("/".join([*above, name]))
            elif name != "lost+found":  # only root may look into it
                seen.add(real)
                yield from walk(entries[name]["name"], [*above, name], seen)

    if filesystem.isdir(start):
        real_start = start if is_remote(path) else os.path.realpath(start)
        files, depth = list(walk(start, [], {real_start})), None if "**" in pattern else len(pattern) or 1
    else:
        require(filesystem.isfile(start), f"{key}: {path} is a pipe or a device, and data is read twice. Save it.")
        file = DataFile(location(start), size=filesystem.size(start))
        if not pattern:
            return Listing([file], one_file=True)
        return _list_inside(file, pattern, path, key)
    listing = _matching(files, pattern)
    if pattern and not listing.files:
        raise _not_found(start, pattern, _entries(filesystem, start), path, key)
    return replace(listing, depth=depth, loops=tuple(loops))


def _list_inside(archive: DataFile, pattern: list[str], path: str, key: str) -> Listing:
    members = zip_members(archive)
    require(members is not None, f"{key}: {archive} is a file, so there is no {path}. Name the file itself.")
    listing = _matching([replace(member, name=member.name.partition("/")[2]) for member in members or []], pattern)
    if not listing.files:
        raise _not_found(str(archive), pattern, (file.name for file in listing.passed), path, key)
    return listing


def _matching(files: list[DataFile], pattern: list[str]) -> Listing:
    by_glob = any(glob.has_magic(part) for part in pattern)
    matches = sorted((file for file in files if _matches(parts(file), pattern)), key=parts)
    one_file = not by_glob and [parts(file) for file in matches] == [pattern]
    return Listing(matches, one_file, by_glob, passed=files)


def _not_found(start: str, pattern: list[str], beside: Iterable[str], path: str, key: str) -> UsageError:
    missing, known = "/".join(pattern), sorted(name for name in beside if not name.startswith("."))
    return UsageError(f"{key}: {path} was not found: {start} has no '{missing}'. {nearest(pattern[0], known)}")


def _is_served(url: str) -> bool:
    """Tell whether the server has this address. Some have ones that go on after a zip, such as data.zip/content."""
    try:
        with DataFile(url).stored() as stream:
            stream.read(1)
    except Unreadable:
        return False
    return True


def _entries(filesystem: Any, folder: str) -> dict[str, dict[str, Any]]:
    """Describe what a folder holds, by name. fsspec's `ls` does not follow a link, and its `info` does."""
    entries = {}
    for entry in filesystem.ls(folder, detail=True):
        name = entry["name"].rstrip("/")
        if name != folder.rstrip("/"):  # an object store can list a folder's own marker
            followed = entry.get("islink") and filesystem.exists(name)
            entries[name.rpartition("/")[2]] = filesystem.info(name) if followed else entry
    return entries


def _existing_start(filesystem: Any, path: str) -> tuple[str, list[str]]:
    """Cut a path into its longest start that exists, and the rest, which is a glob or a path inside a zip."""
    names = path.rstrip("/").split("/")
    for count in range(len(names), 0, -1):
        start = "/".join(names[:count]) or "/"
        for spelling in (start, _ESCAPED.sub(r"\1", start)):
            if filesystem.exists(spelling):
                return spelling, names[count:]
    raise FileNotFoundError("there is no such file or folder")


def _matches(names: Sequence[str], pattern: Sequence[str], so_far: bool = False) -> bool:
    """Tell whether a path is a match of the glob, or lies under one. With `so_far`, it may also lead to one."""
    if not pattern or not names:
        return so_far or not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:], so_far) or _matches(names[1:], pattern, so_far)
    return (names[0] == pattern[0] or fnmatchcase(names[0], pattern[0])) and _matches(names[1:], pattern[1:], so_far)


def _numbered(url: str, key: str) -> list[str]:
    """Spell out a range: part-{00..15}.gz stands for 16 files."""
    found = _NUMBER_RANGE.search(url)
    if not found:
        return [url]
    numbers = range(int(found[1]), int(found[2]) + 1)
    require(
        numbers.stop - numbers.start <= limits.NUMBERED_URLS,
        f"{key}: {found[0]} stands for more than {limits.NUMBERED_URLS:,} files, which is the limit. Narrow the range.",
    )
    return [url.replace(found[0], str(number).zfill(len(found[1]))) for number in numbers] or [url]


def zip_members(file: DataFile) -> list[DataFile] | None:
    """List a zip as if it were a folder of its own name. Any other file gives None, and so does a workbook."""
    with file.open() as stream:
        if not stream.read(4).startswith(ZIP_MAGIC):
            return None
    with file.open(seekable=True) as stream, zipfile.ZipFile(stream) as archive:
        names = [info.filename for info in archive.infolist() if not info.is_dir()]
    if _WORKBOOK_PARTS.intersection(names):
        return None
    if len(file.members) >= limits.WRAPPERS:
        raise UsageError(f"{file} is packed more than {limits.WRAPPERS} times over. Unpack it first.")
    if len(names) > limits.ZIP_MEMBERS:
        raise UsageError(f"{file} holds more than {limits.ZIP_MEMBERS:,} files, which is the limit. Unpack it first.")
    if len(set(names)) < len(names):
        raise UsageError(f"{file} holds two files of the same name. Unpack it, and keep the right one.")
    return [
        replace(file, name=f"{file.name}/" + name.replace("\\", "/"), members=(*file.members, name)) for name in names
    ]
