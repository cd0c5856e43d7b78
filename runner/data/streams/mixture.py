"""Sources mixed by quota: the next row comes from the source that is furthest behind its weight.

Nothing is drawn by chance, so a share is within a row of its weight at every moment. A cursor is
{"done": rows of this epoch, "stopped": bool, "weights": {source: weight}, "sources": {source: Place}}.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import xxhash

from runner.console import notice
from runner.data.corpus import ID, Corpus, RowWindow, WindowRequest
from runner.data.seeds import Purpose, generator
from runner.data.streams.passes import FilePasses, Passes, Row
from runner.errors import UsageError, nearest

WINDOW_ROWS = 65_536
WINDOW_BYTES = 4 << 20
# A part of a window is read ahead of the mixing, so that tokens are counted a batch at a time, and by all ranks.
_AHEAD_PARTS, _LEAST_AHEAD_ROWS = 16, 256

TokenCounter = Callable[[pa.Table], np.ndarray]
OnEnd = Literal["restart", "stop", "drop"]


def check_count(key: str, value: Any, least: int = 1) -> None:
    if value is not None and (type(value) is not int or value < least):
        raise UsageError(f"{key} must be a whole number of at least {least}, not {value!r}.")


def check_weights(weights: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UsageError(f"The weight of source {name} must be a number of at least 0, not {weight!r}.")
    if not any(weights.values()):
        raise UsageError("Every source has weight 0. Set data.sources.NAME.weight above 0 for at least one.")


@dataclass(frozen=True)
class MixedSource:
    name: str
    weight: float
    on_end: OnEnd
    passes: Passes
    size: int | None  # training rows in a pass: counted, estimated or unknown
    blank: int = 0  # rows skipped before the passes, by a source held in memory
    held_out: int = 0

    def rows(self, seed: int, place: "Place") -> Generator[Row, None, None]:
        """Yield the rest of the pass that `place` is in."""
        # By name, so that adding a source leaves the order of the others as it was.
        order = generator(seed, Purpose.STREAM, xxhash.xxh32_intdigest(self.name.encode()), place.passes)
        return self.passes.rows(order, place.shard, place.row)


@dataclass
class Place:
    """Where a source stands, and its counts so far."""

    passes: int = 0
    shard: int = 0
    row: int = 0
    in_pass: int = 0
    last_pass: int = 0  # rows that it held
    served: int = 0  # rows or tokens since the weights last changed
    rows: int = 0
    tokens: int = 0
    blank: int = 0
    held_out: int = 0


class _Feed:
    """A source's open pass. Rows read ahead are not in `place`, so a new feed at that place gives the same rows."""

    def __init__(self, part: MixedSource, place: Place, seed: int) -> None:
        self.part, self.place, self._seed = part, place, seed
        self._rows: Generator[Row, None, None] | None = None
        self._ahead: deque[Row] = deque()
        self.costs: deque[int] = deque()
        self.ahead_rows = self.ahead_bytes = 1  # set for each window

    def has_more(self) -> bool:
        if not self._ahead:
            self._read_ahead()
        if not self._ahead and self.part.on_end == "restart":
            place = self.place
            if not place.in_pass:
                raise UsageError(f"Source {self.part.name} has no rows to train on: all are blank or held out.")
            place.passes, place.last_pass = place.passes + 1, place.in_pass
            place.shard, place.row, place.in_pass, self._rows = 0, 0, 0, None
            return self.has_more()
        return bool(self._ahead)

    def next_cost(self, count_tokens: TokenCounter | None) -> int:
        if not self.costs and count_tokens:
            self.costs.extend(count_tokens(self.part.passes.table([row.item for row in self._ahead])).tolist())
        return self.costs[0] if count_tokens else 1

    def take(self, count_tokens: TokenCounter | None) -> Row:
        place, cost, row = self.place, self.next_cost(count_tokens), self._ahead.popleft()
        if count_tokens:
            place.tokens += self.costs.popleft()
        place.shard, place.row = row.shard, row.row
        place.served += cost
        place.rows += 1
        place.in_pass += 1
        place.blank += row.blank
        place.held_out += row.held_out
        return row

    def close(self) -> None:
        if self._rows is not None:
            self._rows.close()

    def _read_ahead(self) -> None:
        if self._rows is None:
            self._rows = self.part.rows(self._seed, self.place)
        size = 0
        for row in self._rows:
            self._ahead.append(row)
            size += row.size
            if len(self._ahead) == self.ahead_rows or size >= self.ahead_bytes:
                break


@dataclass(kw_only=True)
class Mixture(Corpus):
    parts: list[MixedSource]
    by_tokens: bool
    window_scale: int | None = None  # None: a window grows with the step
    streamed: bool = True
    _feeds: list[_Feed] = field(default_factory=list, init=False, repr=False)
    _feeds_at: tuple[int, Any] | None = field(default=None, init=False, repr=False)  # seed and cursor
    _announced: set[str] = field(default_factory=set, init=False, repr=False)

    def check_changes(self, changes: Mapping[str, Any]) -> None:
        others = [key for key in changes if key not in ("sources", "epoch_rows")]
        sources, names = changes.get("sources", {}), [part.name for part in self.parts]
        if not isinstance(sources, Mapping) or not all(isinstance(changed, Mapping) for changed in sources.values()):
            raise UsageError("refresh.stages: write a change of weight as data: {sources: {NAME: {weight: 0.2}}}.")
        for name, change in sources.items():
            if name not in names:
                raise UsageError(f"refresh.stages: there is no source '{name}'. {nearest(name, names)}")
            others += [f"sources.{name}.{key}" for key in change if key != "weight"]
        if others:
            raise UsageError(
                f"A stage cannot change data.{others[0]}, only data.epoch_rows and data.sources.NAME.weight. "
                "Remove it from refresh.stages."
            )
        check_count("refresh.stages: data.epoch_rows", changes.get("epoch_rows"))
        check_weights(self.weights(changes))

    def window(self, request: WindowRequest) -> RowWindow:
        cursor, weights = request.cursor or {}, self.weights(request.changes)
        feeds = self._feeds_for(request)
        epoch_rows = request.changes.get("epoch_rows") or self.epoch_rows
        most_rows, most_bytes = min(WINDOW_ROWS * request.scale, epoch_rows), WINDOW_BYTES * request.scale
        for feed in feeds:
            feed.ahead_rows = max(most_rows // _AHEAD_PARTS, _LEAST_AHEAD_ROWS)
            feed.ahead_bytes = most_bytes // _AHEAD_PARTS
            feed.costs.clear()  # counted by an earlier request's function
            if weights != cursor.get("weights"):
                feed.place.served = 0  # new weights start even: nothing is made up for
        before = cursor.get("done", 0) if request.index else 0
        active = [] if cursor.get("stopped") else [feed for feed in feeds if weights[feed.part.name]]
        count_tokens = request.count_tokens if self.by_tokens else None

        def due(feed: _Feed) -> float:
            return (feed.place.served + feed.next_cost(count_tokens) / 2) / weights[feed.part.name]

        items: dict[_Feed, list[Any]] = {feed: [] for feed in feeds}
        taken = size = 0
        active = self._still_going(active)
        while active and taken < min(most_rows, epoch_rows - before) and size < most_bytes:
            feed = min(active, key=due) if len(active) > 1 else active[0]
            row = feed.take(count_tokens)
            items[feed].append(row.item)
            taken, size = taken + 1, size + row.size
            if not feed.has_more():
                active = self._still_going(active)

        rows = pa.concat_tables(feed.part.passes.table(items[feed]) for feed in feeds).combine_chunks()
        hashes = [feed.part.passes.hashes(items[feed]) for feed in feeds if isinstance(feed.part.passes, FilePasses)]
        places = {feed.part.name: asdict(feed.place) for feed in feeds}
        after = {"done": before + taken, "stopped": not active, "weights": weights, "sources": places}
        self._feeds_at = request.seed, copy.deepcopy(after)
        return RowWindow(
            rows=rows,
            start=min(before / epoch_rows, 1.0),
            end=min((before + taken) / epoch_rows, 1.0) if active else 1.0,
            # A stream moves on between refreshes too, so the draw alone does not tell its windows apart.
            identity=(request.draw, request.index, xxhash.xxh32_intdigest("\n".join(rows[ID].to_pylist()).encode())),
            cursor_after=after,
            report=self._report(feeds),
            numbers=self._numbers([items[feed] for feed in feeds]),
            hashes=np.concatenate(hashes) if hashes else None,
        )

    def row_counts(self) -> dict[str, int]:
        for part in self.parts:
            if not part.passes.in_memory:
                raise UsageError(
                    f"Source {part.name} is too large for memory and is read as training goes, so its rows keep no "
                    "`loss`. Ask for `scores` instead, as refresh=hard_sources does, or set data.limit."
                )
        return {part.name: part.size or 0 for part in self.parts}

    def _numbers(self, items: list[list[Any]]) -> np.ndarray | None:
        """An item of a source in memory is its row's place there. The sources are numbered one after the other."""
        if not all(part.passes.in_memory for part in self.parts):
            return None
        starts = np.cumsum([0, *self.row_counts().values()])
        return np.concatenate([np.array(own, np.int64) + start for own, start in zip(items, starts, strict=False)])

    def weights(self, changes: Mapping[str, Any]) -> dict[str, float]:
        changed = changes.get("sources", {})
        return {part.name: changed.get(part.name, {}).get("weight", part.weight) for part in self.parts}

    def _feeds_for(self, request: WindowRequest) -> list[_Feed]:
        if self._feeds_at != (request.seed, request.cursor):
            for feed in self._feeds:
                feed.close()
            saved = request.cursor["sources"] if request.cursor else {}
            self._feeds = [
                _Feed(
                    part, Place(**saved.get(part.name, {"blank": part.blank, "held_out": part.held_out})), request.seed
                )
                for part in self.parts
            ]
        self._feeds_at = None  # if the window fails half built, its feeds are of no use
        return self._feeds

    def _still_going(self, feeds: list[_Feed]) -> list[_Feed]:
        going = [feed for feed in feeds if feed.has_more()]
        ended = [feed.part for feed in feeds if feed not in going]
        if any(part.on_end == "stop" for part in ended):
            going = []
        for part in ended:
            if part.name not in self._announced:
                self._announced.add(part.name)
                then = "goes on without it" if going else "ends with the rows read so far"
                notice(f"Source {part.name} has run out (on_end={part.on_end}): training {then}.")
        return going

    def _report(self, feeds: list[_Feed]) -> dict[str, float]:
        rows, tokens = sum(feed.place.rows for feed in feeds), sum(feed.place.tokens for feed in feeds)
        report: dict[str, float] = {}
        for feed in feeds:
            place, size = feed.place, feed.place.last_pass or feed.part.size
            figures = {
                "share": place.tokens / max(tokens, 1) if self.by_tokens else place.rows / max(rows, 1),
                "rows": place.rows,
                "passes": place.passes + (min(place.in_pass / size, 1.0) if size else 0.0),
                "skipped_blank": place.blank,
                "skipped_held_out": place.held_out,
            }
            if self.by_tokens:
                figures |= {"tokens": place.tokens, "row_share": place.rows / max(rows, 1)}
            report |= {f"source/{feed.part.name}/{name}": value for name, value in figures.items()}
        return report


def in_turns(tables: list[pa.Table]) -> pa.Table:
    """The first row of each table, then the second of each, so that any start of the result shows every source."""
    turns = np.concatenate([np.arange(len(table)) for table in tables])
    return pa.concat_tables(tables).take(np.argsort(turns, kind="stable"))
