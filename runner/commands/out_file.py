"""The file that `--out` names. It may replace another file, but never an input or one of a run's own."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from runner.console import muted
from runner.errors import UsageError, require
from runner.runs.atomic import WriteError, replacing
from runner.runs.folder import RunFolder, flatten, owner_of


def refuse_to_overwrite(out: Path, configs: Mapping[Path, Mapping[str, Any]], inputs: Iterable[str] = ()) -> None:
    """Refuse a file of any run, of the data that the configs of these runs or model/ folders name, or of `inputs`."""
    if owner := owner_of(out):
        raise UsageError(f"--out {out} would overwrite one of runner's own files in {owner}. Name another file.")
    if not out.is_file():
        return
    message = f"--out {out} would overwrite a file of the data. Name another."
    require(not any(out.resolve() in _files_at(path) for path in inputs), message)
    paths = {found for run, config in configs.items() for found in _data_paths(run, config)}
    require(not any(out.resolve() in _training_files(path, texts) for path, texts in paths), message)


def _data_paths(run: Path, config: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Yield each path that a run's config may read, and whether it is a corpus, whose subfolders are read too."""
    data = config["data"] if isinstance(config.get("data"), Mapping) else {}
    texts = ".parsers.text." in str(data.get("_target_"))
    started_in = RunFolder(run.parent if run.name == "model" else run).results().get("cwd", ".")
    for key, value in flatten(config).items():
        if isinstance(value, str) and "://" not in value:
            for path in (os.path.join(start, os.path.expanduser(value)) for start in (".", started_in)):
                if os.path.isfile(path) or (key.startswith("data.") and key.endswith("path")):
                    yield path, texts
    if data.get("path") is None and data.get("origin") == "path" and (root := os.environ.get("RUNNER_DATA")):
        yield os.path.join(os.path.expanduser(root), str(data.get("name"))), texts


def _training_files(path: str, texts: bool) -> set[Path]:
    """List the files of the data.

    Beside a train.csv, only the files that are named after a split are data, so submission.csv may be replaced.
    """
    from runner.data.files.locate.split_names import TRAIN, split_named_by

    files = _files_at(path, texts)
    if os.path.isdir(path) and not texts and TRAIN in {split_named_by(file.name) for file in files}:
        folder = Path(path).resolve()
        return {file for file in files if file.parent != folder or split_named_by(file.name) is not None}
    return files


def _files_at(path: str, texts: bool = False) -> set[Path]:
    from runner.data.files.locate.paths import find_tables, find_texts
    from runner.data.files.transport import is_remote

    if os.path.isfile(path := os.path.expanduser(path)):
        return {Path(path).resolve()}
    if not is_remote(path):
        with muted(), contextlib.suppress(UsageError):  # a hub id, clips, or data that has gone
            return {file.path.resolve() for file in (find_texts if texts else find_tables)(path, "data.path").files}
    return set()


@contextlib.contextmanager
def opened(path: Path | None) -> Iterator[TextIO]:
    """Yield standard output, or a file that takes the place of `path` only if the block succeeds."""
    if path is None:
        yield sys.stdout
        return
    is_device = path.exists() and not path.is_file()  # or a pipe: it is written to, and not replaced
    try:
        with (
            contextlib.nullcontext(path) if is_device else replacing(path.resolve()) as draft,
            draft.open("w", newline="", encoding="utf-8") as file,
        ):
            yield file
    except (WriteError, BrokenPipeError):
        raise
    except OSError as error:
        raise UsageError(f"Cannot write --out {path}: {error.strerror}.") from None
