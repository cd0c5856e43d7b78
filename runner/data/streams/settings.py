"""The settings that every kind of mixture shares, and their ranges."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from runner.data.context import Context
from runner.data.sources.origin import Origin
from runner.errors import UsageError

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


@dataclass(kw_only=True)
class MixSettings:
    context: Context = field(default_factory=Context)
    name: str
    origin: Origin | None = None
    mix_by: Literal["rows", "tokens"] = "rows"
    on_end: OnEnd = "restart"  # what a source does when it runs out, unless it says otherwise
    epoch_rows: int | None = None
    val_size: float | None = None
    test_size: float | None = None
    split_seed: int = 0
    limit: int | None = None

    def check(self, weights: Mapping[str, float]) -> None:
        if not weights:
            raise UsageError("data.sources is empty. Add one with +data.sources.NAME.path=FILE.")
        for name in weights:
            if not re.fullmatch(r"[\w-]+", str(name)):
                raise UsageError(f"data.sources: name the source '{name}' with letters, digits, _ and - alone.")
        check_weights(weights)
        check_count("data.epoch_rows", self.epoch_rows)
        check_count("data.limit", self.limit, len(weights))
        check_count("data.split_seed", self.split_seed, 0)
        shares = [0.1 if share is None else share for share in (self.val_size, self.test_size)]
        if not (min(shares) >= 0 and sum(shares) < 1):
            raise UsageError(
                f"data.val_size and data.test_size are shares that must leave rows to train on, "
                f"such as 0.1 each, not {shares[0]} and {shares[1]}."
            )

    def limits(self, sources: int) -> list[int | None]:
        """Deal `limit` out evenly: weights may change with the stage, and the rows kept may not."""
        return [self.limit and len(range(number, self.limit, sources)) for number in range(sources)]


@dataclass(kw_only=True)
class TextSettings(MixSettings):
    task: Literal["language_model"] = "language_model"
    fallback: Literal["sample", "error"] = "sample"
    eval_rows: int = 5000  # with eval_mb, caps each source's validation split and its test split
    eval_mb: float = 2.0
    retries: int = 8
    retry_wait_s: float = 1.0

    def check(self, weights: Mapping[str, float]) -> None:
        super().check(weights)
        check_count("data.eval_rows", self.eval_rows)
        check_count("data.retries", self.retries, 0)
        for key in "eval_mb", "retry_wait_s":
            if not 0 < getattr(self, key) < math.inf:
                raise UsageError(f"data.{key} must be above 0, not {getattr(self, key)}.")
