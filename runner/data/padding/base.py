"""What all strategies share. A strategy overrides `plan`, `widths`, or both."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from runner.data.items import Truncate
from runner.errors import UsageError, nearest, require

NO_LIMIT = 2**40
MOST_WIDTH = 1_000_000  # that a setting may pad to
MOST_POSITIONS = 30_000_000  # of a batch; its embeddings alone take 15 GB at 128 numbers each
_SECONDS = re.compile(r"\d+\.?\d*s")
Length = int | str  # steps, or seconds of audio such as "12.5s"


@dataclass(frozen=True)
class BatchPlan:
    items: np.ndarray
    widths: np.ndarray  # [sequence fields]
    lanes: np.ndarray | None = None  # when packed: each item's row in the batch, in rising order
    weight: float = 1.0
    whole: bool = False  # it holds one held-out item that is over max_length, and is not truncated

    def __post_init__(self) -> None:
        _refuse_large_batch(self.height, int(self.widths.sum()))

    @property
    def height(self) -> int:
        return len(self.items) if self.lanes is None else int(self.lanes[-1]) + 1

    @property
    def positions(self) -> int:
        return self.height * int(self.widths.sum())


@dataclass(kw_only=True)
class Padding:
    max_length: Length | list[Length] | dict[str, Length] | None = None
    batch_size: int | None = None
    batch_tokens: Length | None = None
    side: Literal["right", "left"] = "right"
    truncate: Truncate = "head"
    mask: bool = True
    min_width: Length = 1
    multiple_of: int = 1

    packs: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.batch_size is None and self.batch_tokens is None:
            self.batch_size = 64
        require(
            self.batch_size is None or self.batch_tokens is None,
            "Give one of padding.batch_size and padding.batch_tokens, and leave the other null.",
        )
        for key in ("batch_size", "multiple_of"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"padding.{key} must be 1 or more.")
        refuse_over("multiple_of", self.multiple_of, MOST_WIDTH)
        refuse_over("min_width", self.min_width, MOST_WIDTH)
        refuse_over("batch_size", self.batch_size, MOST_POSITIONS)
        refuse_over("batch_tokens", self.batch_tokens, MOST_POSITIONS)
        refuse_over("max_length", self.max_length, MOST_WIDTH if self.pads_to_max_length else NO_LIMIT)
        # Until `for_fields` sets them:
        self.limits = np.array([NO_LIMIT])
        self.budget: int | None = None
        self._narrowest = 1
        self._rate: float | None = None
        self.plans_answer = False
        self.truncates = True  # else training goes without an item over the limit, and evaluation takes it whole

    def for_fields(
        self, steps_per_second: Mapping[str, float | None], plans_answer: bool = False, cuts_clips: bool = False
    ) -> Self:
        """Return a copy whose limits are in steps, for sequences with these rates. Text has the rate None.

        With `plans_answer`, the last sequence is a decoder's answer, which is never truncated.
        """
        names, given = list(steps_per_second), self.max_length
        if isinstance(given, dict):
            for name in given:
                require(name in names, f"padding.max_length names '{name}', no text field. {nearest(name, names)}")
            for name in names:
                require(name in given, f"padding.max_length gives no limit for the field '{name}'. Add one.")
            given = [given[name] for name in names]
        listed: list[Any] = given if isinstance(given, list) else [given] * len(names)
        require(len(listed) == len(names), f"padding.max_length lists {len(listed)} limits for the fields {names}.")
        rates = list(steps_per_second.values())
        if plans_answer and rates[0] is not None and not isinstance(given, list):
            listed[-1] = None  # a single limit is the clip's
        fitted = copy.copy(self)
        fitted.plans_answer = plans_answer
        fitted._rate = rates[0] if rates else None
        fitted.truncates = fitted._rate is None or cuts_clips
        limits = [
            NO_LIMIT if length is None else _steps("max_length", length, rate)
            for length, rate in zip(listed, rates, strict=True)
        ]
        fitted.limits = np.array(limits, dtype=np.int64)
        fitted.budget = None if self.batch_tokens is None else fitted.in_steps("batch_tokens", self.batch_tokens)
        fitted._narrowest = fitted.in_steps("min_width", self.min_width)
        require(
            fitted._narrowest <= max(limits, default=NO_LIMIT),
            f"padding.min_width={self.min_width} is above padding.max_length={self.max_length}. Raise that, or "
            "lower it.",
        )
        require(names or fitted.budget is None, "padding.batch_tokens cannot apply to data with no text or audio.")
        padded_to = [limit if self.pads_to_max_length and limit < NO_LIMIT else 1 for limit in limits]
        _refuse_large_batch(self.batch_size or 1, int(fitted.rounded(np.array(padded_to)).sum()))
        if (fitted.limits < NO_LIMIT).all():
            fitted._check_budget(int(fitted.rounded(fitted.limits).sum()))
        return fitted

    @property
    def pads_to_max_length(self) -> bool:
        """Otherwise max_length only truncates, and a very large one costs nothing."""
        return self.packs

    @property
    def longest_whole(self) -> int:
        """The length of the longest item of one field that fits both max_length and batch_tokens."""
        fitting = NO_LIMIT if self.budget is None else self.budget // self.multiple_of * self.multiple_of
        return min(int(self.limits[0]), fitting)

    def kept(self, lengths: np.ndarray) -> np.ndarray:
        """Return the number of steps that reach the model, as [items, fields]."""
        if not self.truncates:
            return lengths
        kept: np.ndarray = np.minimum(lengths, self.limits)
        if self.plans_answer:
            kept[:, -1] = lengths[:, -1]
        return kept

    def full_widths(self, lengths: np.ndarray) -> np.ndarray:
        """Return widths of max_length, or more for a held-out clip or answer that is over it."""
        return self.rounded(np.maximum(np.where(self.limits < NO_LIMIT, self.limits, 0), lengths))

    def in_steps(self, key: str, length: Length) -> int:
        return _steps(key, length, self._rate)

    def rounded(self, lengths: np.ndarray) -> np.ndarray:
        return -(-np.maximum(lengths, self._narrowest) // self.multiple_of) * self.multiple_of

    def widths(self, lengths: np.ndarray) -> np.ndarray:
        """Return the least width that each item may be padded to, as [items, fields]. A batch takes its widest."""
        return self.rounded(lengths)

    def plan(self, lengths: np.ndarray, rng: np.random.Generator) -> list[BatchPlan]:
        """Put each item in one batch. `lengths` is [items, fields], after truncation. The caller shuffles batches."""
        return self.cut(rng.permutation(len(lengths)), self.widths(lengths))

    def cut(self, order: np.ndarray, widths: np.ndarray) -> list[BatchPlan]:
        """Divide the items, in this `order`, into batches that are as large as batch_size or batch_tokens allows."""
        batches, start = [], 0
        while start < len(order):
            size = self.batch_size
            if self.budget is not None:
                first = int(widths[order[start]].sum())
                if self.truncates:  # a held-out clip or answer over the limit gets a batch of its own
                    self._check_budget(int(np.minimum(widths[order[start]], self.rounded(self.limits)).sum()))
                widest = np.maximum.accumulate(widths[order[start : start + self.budget // first]]).sum(axis=1)
                size = int((widest * np.arange(1, len(widest) + 1) <= self.budget).sum())
            items = order[start : start + (size or 1)]
            batches.append(BatchPlan(items, widths[items].max(axis=0)))
            start += len(items)
        return batches

    def _check_budget(self, width: int) -> None:
        require(
            self.budget is None or width <= self.budget,
            f"padding.batch_tokens={self.batch_tokens} cannot hold one row of {width} positions. "
            "Raise it, or lower padding.max_length.",
        )


def _refuse_large_batch(rows: int, width: int) -> None:
    if rows * width > MOST_POSITIONS:
        raise UsageError(
            f"A batch of {rows:,} rows would have {rows * width:,} positions, and the limit is {MOST_POSITIONS:,}. "
            "Lower padding.batch_size, padding.max_length or padding.min_width."
        )


def refuse_over(key: str, value: object, limit: int) -> None:
    """Refuse a length (or a list or mapping of them) over the limit. Audio has at most 100 steps a second."""
    lengths = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    for length in lengths:
        if isinstance(length, str) and _SECONDS.fullmatch(length):
            most = limit // 100
            require(float(length[:-1]) <= most, f"padding.{key}={length} is over the limit of {most:,}s. Lower it.")
        elif isinstance(length, int):
            require(length <= limit, f"padding.{key}={length} is over the limit of {limit:,}. Lower it.")


def _steps(key: str, length: Length, per_second: float | None) -> int:
    if isinstance(length, str):
        if per_second is None or not _SECONDS.fullmatch(length):
            raise UsageError(f"padding.{key}={length}: give a whole number, or for audio seconds such as 10s.")
        length = round(float(length[:-1]) * per_second)
    require(length >= 1, f"padding.{key} must be 1 or more.")
    return length
