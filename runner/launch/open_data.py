"""Opening a job's data, and telling the user what it is."""

import copy
import json
from dataclasses import replace
from typing import Any

from runner.config.build import build_source
from runner.config.experiment import refuse_what_cannot_apply
from runner.console import excerpt, notice
from runner.data.corpus import Corpus
from runner.data.source import Source
from runner.errors import require
from runner.inference.lineage import count_seen, record_at_start
from runner.launch.spec import RunSpec
from runner.runs.folder import RunFolder
from runner.training.ranks.group import Ranks


class OpenData:
    """Opens the data for the jobs of one launch.

    It keeps the latest corpus for a sweep's next job. It also remembers where named data was found, so that no job
    trains on the built-in sample while the others have the hub's copy.
    """

    def __init__(self, rows: Any = None) -> None:
        """`rows` is what was passed as `data=` from Python."""
        self._rows = rows
        self._latest: tuple[str, Corpus] | None = None
        self._handed_on: tuple[str, Corpus] | None = None  # what `_latest` becomes in another process
        self._origins: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the corpus, since a launcher's processes open the data for themselves."""
        return vars(self) | {"_latest": self._handed_on, "_handed_on": None}

    def for_ranks(self, spec: RunSpec) -> "OpenData":
        """Return a copy to be pickled for the ranks that this process starts. It takes an opened stream along."""
        copied = copy.copy(self)
        copied._handed_on = self._opened_stream(spec)
        return copied

    def share_stream(self, spec: RunSpec, ranks: Ranks) -> None:
        """Have the first rank open a stream for all, since opening reads up to 32 MB of each source."""
        if ranks.count > 1 and (stream := ranks.from_first(lambda: self._opened_stream(spec))):
            self._latest = stream

    def known_origin(self, config: dict[str, Any]) -> str | None:
        return self._origins.get(_location(config))

    def keep_origin(self, config: dict[str, Any], origin: str | None) -> None:
        if origin:
            self._origins[_location(config)] = origin

    def open(self, spec: RunSpec) -> tuple[RunSpec, Corpus]:
        """Return the run with its data.origin settled, and its corpus. Keys that do not suit the data are refused."""
        spec = spec.with_origin(self.known_origin(spec.config))
        key = json.dumps([spec.config["data"] | {"origin": None}, spec.config.get("init_from")], default=str)
        if self._latest is None or self._latest[0] != key:
            self._latest = None  # so that two tables are never in memory at once
            self._latest = key, self._open(spec)
            _announce(self._latest[1], spec.config)
        corpus = self._latest[1]
        refuse_what_cannot_apply(spec.config, spec.composed.given, corpus)
        self.keep_origin(spec.config, corpus.origin)
        return spec.with_origin(corpus.origin), corpus

    def _opened_stream(self, spec: RunSpec) -> tuple[str, Corpus] | None:
        """Return a stream with its key, in a form that can be pickled. The user's own classes and rows may not be."""
        source = spec.experiment.source
        is_stream = isinstance(source, Source) and source.is_streamed and type(source).__module__.startswith("runner.")
        if not is_stream or self._rows is not None:
            return None
        self.open(spec)
        assert self._latest is not None
        key, corpus = self._latest
        return key, replace(corpus)  # the copy has none of the files that an earlier job left open

    def _open(self, spec: RunSpec) -> Corpus:
        folder, source = RunFolder(spec.composed.folder), spec.experiment.source
        earlier = record_at_start(spec.config, folder)
        if earlier or self._rows is not None:
            source = build_source(folder.as_begun(spec.config), self._rows, earlier)
        corpus = source.open()
        require(
            self._rows is None or corpus.origin == "python",
            "data= cannot apply: this source reads its own rows. Use data=table.",
        )
        corpus.earlier = earlier
        if isinstance(source, Source):
            corpus.split_facts |= count_seen(corpus, source.hold_out_seen, spec.experiment.cache.scratch)
            if exclusions := source.exclusions():
                corpus.split_facts["data/exclude_digest"] = exclusions.digest
        return corpus


def _location(config: dict[str, Any]) -> str:
    return json.dumps([config["data"].get(key) for key in ("name", "path", "hub", "sources", "fallback")], default=str)


def sample_name(config: dict[str, Any]) -> str:
    return str(config["data"].get("sample_name") or "synthetic sample")


def sample_warning(config: dict[str, Any]) -> str:
    how = config["data"].get("how_to_get") or "Give data.path, or each source's path, to use the real data."
    return f"This is the built-in {sample_name(config)}, not the real data: its scores say nothing about that. {how}"


def _announce(corpus: Corpus, config: dict[str, Any]) -> None:
    if corpus.origin == "sample":
        notice(sample_warning(config))
    facts = corpus.facts()
    rows = ", ".join(f"{facts[f'data/{split}_rows']:,} {split}" for split in ("train", "val", "test", "dropped"))
    if reasons := [f"{reason.replace('_', ' ')} {count:,}" for reason, count in corpus.dropped.items() if count]:
        rows += f" ({', '.join(reasons)})"
    inferred = " (inferred; data.task overrides it)" if config["data"].get("task") is None else ""
    labels = f": {excerpt(', '.join(corpus.labels), 160)}" if corpus.labels else ""
    notice(f"Rows: {rows}. Task: {corpus.task}{inferred}{labels}")
