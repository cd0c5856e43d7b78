"""Fetches a hub data set, or finds it in the hub's cache. HF_TOKEN is taken from the environment."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from runner.console import notice
from runner.data.files import DataFile
from runner.data.files.in_memory import LoadedRows, as_file
from runner.data.files.transport import PINNED_HUB_FILE
from runner.errors import RunError, UsageError, nearest, require
from runner.runs.atomic import replacing
from runner.runs.hub_commits import HUB_TIMEOUT_S, commit_of

_FINAL_STATUSES = (401, 403, 404, 410)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.(csv|tsv|txt|jsonl?|parquet|arrow|feather|xlsx?|gz|zip|smi)$", re.IGNORECASE)


class Refusal(NamedTuple):
    reason: str
    rate_limited: bool = False


def is_hub_id(path: str) -> bool:
    """Tell whether a path has the form `owner/name` and does not look like a mistyped local path."""
    return bool(_HUB_ID.fullmatch(path)) and not _FILE_ENDING.search(path) and not Path(path).parent.exists()


def why_not_served(hub_id: str) -> Refusal | None:
    """Say why the hub does not serve this data set to this user now, or give None if it does."""
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(hub_id, timeout=HUB_TIMEOUT_S)
    except Exception as error:  # offline mode, DNS, TLS, proxies and HTTP statuses share no base class
        if getattr(getattr(error, "response", None), "status_code", None) == 429:
            return Refusal("the hub's rate limit is reached", rate_limited=True)
        return Refusal(f"the hub did not serve {hub_id} ({type(error).__name__})")
    return None


@dataclass
class HubData:
    """One configuration of a hub data set. `key` is where its keys are in the config, for messages."""

    id: str
    subset: str | None = None
    revision: str | None = None
    key: str = "data"

    def __post_init__(self) -> None:
        self.revision = commit_of(self.id, self.revision, "dataset") or self.revision

    def cached_files(self, names: Sequence[str]) -> list[DataFile] | None:
        """Give these files of the repository, if the hub's cache holds them all."""
        from huggingface_hub import try_to_load_from_cache

        paths = [try_to_load_from_cache(self.id, name, repo_type="dataset", revision=self.revision) for name in names]
        files = [DataFile(path, name) for path, name in zip(paths, names, strict=True) if isinstance(path, str)]
        return files if len(files) == len(names) else None

    def download_files(self, names: Sequence[str]) -> list[DataFile]:
        """Download these files of the repository byte for byte."""
        if (files := self.cached_files(names)) and self._falls_back_to_cache():
            return files
        with self._explaining_failure():
            return [DataFile(str(self._download(name, self.revision)), name) for name in names]

    def is_prepared(self) -> bool:
        """Tell whether `load_dataset` has left this data set in its cache, from which it serves it when offline."""
        import datasets

        owner, _, name = self.id.rpartition("/")
        folder = Path(datasets.config.HF_DATASETS_CACHE, f"{owner}___{datasets.naming.camelcase_to_snakecase(name)}")
        configs = {info.relative_to(folder).parts[0] for info in folder.glob("*/*/*/dataset_info.json")}
        return self.subset in configs if self.subset else bool(configs)

    def fetched_before(self, split: str | None, cache: Path) -> list[DataFile] | None:
        """Give what the last `fetch` of these splits gave, if it is all still in the hub's caches."""
        if not (record := self._record(split, cache)).is_file():
            return None
        paths: dict[str, list[str]] = json.loads(record.read_text())
        if not all(Path(path).is_file() for own in paths.values() for path in own):
            return None
        return [self._opened(name, own) for name, own in paths.items()]

    def fetch(self, split: str | None, choose: Callable[[list[str]], list[str]], cache: Path) -> list[DataFile]:
        """Prepare only the splits in use, and give each one's rows under its name.

        These are the one that `split` names, which is then called train, or else those that `choose` picks.
        """
        import datasets

        if (earlier := self.fetched_before(split, cache)) and self._falls_back_to_cache():
            return earlier
        with self._explaining_failure():
            builder = datasets.load_dataset_builder(self.id, self.subset, revision=self.revision)
            files = builder.config.data_files or {}  # there are none where `datasets` fell back to its cache
            offered = [str(name) for name in files or builder.info.splits]
            if split is not None and split not in offered:
                raise UsageError(f"{self.key}.split: {self.id} has no split '{split}'. {nearest(split, offered)}")
            used = [split] if split else choose(offered)
            if files and builder.name == "audiofolder":  # `datasets` would need torchcodec to prepare it
                paths = self._audio_folder({name: files[name] for name in used})
            else:
                only: dict[str, Any] = {}
                if files and len(used) < len(offered) and not Path(builder.cache_dir, "dataset_info.json").is_file():
                    # The card lists the sizes of all splits, so they cannot be checked against a part.
                    only = {"data_files": {name: list(files[name]) for name in used}, "verification_mode": "no_checks"}
                splits = datasets.load_dataset(self.id, self.subset, revision=self.revision, **only)
                paths = {name: [file["filename"] for file in splits[name].cache_files] for name in used}
        paths = {"train": paths[split]} if split else paths
        with replacing(self._record(split, cache)) as draft:
            draft.write_text(json.dumps(paths))
        return [self._opened(name, own) for name, own in paths.items()]

    def list_splits(self) -> dict[str, list[DataFile]]:
        """List each split's files without fetching them. `datasets` reads the data set's card, and pins a commit."""
        import datasets

        with self._explaining_failure():
            files = datasets.load_dataset_builder(self.id, self.subset, revision=self.revision).config.data_files
            if not files:  # the hub did not answer, and `datasets` fell back to the copy that it once prepared
                splits = datasets.load_dataset(self.id, self.subset, revision=self.revision)
                return {name: as_file(rows, name, f"{self.id}/{name}").shards() for name, rows in splits.items()}
        return {
            str(name): [DataFile(str(url), str(url).rpartition("@")[2]) for url in urls] for name, urls in files.items()
        }

    def _record(self, split: str | None, cache: Path) -> Path:
        """Return the file that notes where the prepared splits are.

        `datasets` cannot find a data set that it prepared in part without asking the hub.
        """
        name = xxhash.xxh3_64_hexdigest(json.dumps([self.id, self.subset, self.revision, split]).encode())
        return cache / "hub" / f"{name}.json"

    def _opened(self, split: str, paths: list[str]) -> DataFile:
        import datasets

        if not paths[0].endswith(".arrow"):  # the table of an AudioFolder
            return DataFile(paths[0], f"{split}/{Path(paths[0]).name}")
        rows = datasets.concatenate_datasets([datasets.Dataset.from_file(path) for path in paths])
        loaded: LoadedRows = as_file(rows, split, f"{self.id}/{split}")
        return replace(loaded, stored_in=tuple(paths))

    def _audio_folder(self, urls: dict[str, list[str]]) -> dict[str, list[str]]:
        """Download the clips of each split, and give the table that lies beside them."""
        tables = {}
        for split, own in urls.items():
            pinned = [found for url in own if (found := PINNED_HUB_FILE.fullmatch(url))]
            paths = [self._download(found[3], found[2]) for found in pinned]
            tables[split] = [str(path) for path in paths if path.stem == "metadata"]
        require(
            all(len(own) == 1 for own in tables.values()) and len({own[0] for own in tables.values()}) == len(tables),
            f"{self.id} is an AudioFolder that does not have one metadata file for each split. Download it, and name "
            f"its tables with {self.key}.path, {self.key}.val_path and {self.key}.test_path.",
        )
        return tables

    def _download(self, name: str, revision: str | None) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(self.id, name, repo_type="dataset", revision=revision))

    def _falls_back_to_cache(self) -> bool:
        if refusal := why_not_served(self.id):
            notice(f"The copy in the hub's cache is used, since {refusal.reason}.")
        return refusal is not None

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        key = self.key
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # the hub's libraries, their HTTP client and the readers share no base class
            refusal = why_not_served(self.id)
            if refusal and not refusal.rate_limited:
                raise UsageError(
                    f"{key}.path: {self.id} is not a local path, and {refusal.reason}. "
                    "Check the spelling, the network and HF_TOKEN."
                ) from None
            if refusal or _may_pass(error):
                raise RunError(f"The download of {self.id} broke off: {error}\nRun the same command again.") from None
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise UsageError(
                f"The hub data set {self.id} did not load, and trying again will not help: {error}{cause}\n"
                f"Check {key}.subset, {key}.revision and HF_TOKEN, or download its files and give them as {key}.path."
            ) from None


def _may_pass(error: BaseException | None) -> bool:
    """Tell a failure of the network or the server from one of the data set or of what was asked for."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    unanswered = False
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return status not in _FINAL_STATUSES
        from_client = type(error).__module__.startswith(("httpx", "httpcore"))
        unanswered |= from_client or isinstance(error, ConnectionError | TimeoutError | LocalEntryNotFoundError)
        error = error.__cause__
    return unanswered
