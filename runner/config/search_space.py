"""A search's settings, and the values that each of its keys can take, read from Hydra's ranges and choices."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from hydra.core.override_parser.types import Override

from runner.config.overrides import parse, value_of
from runner.errors import Between, Count, require
from runner.runs.same_run import REPEAT_KEYS, affects_results

_EDGE = 0.1  # of a continuous range, at either end


@dataclass(kw_only=True)
class Halving:
    trials: Count | None = None
    max_minutes: Annotated[float, Between(0)] | None = None
    cuts: Annotated[int, Between(0, 6)] = 2
    reduction: Annotated[int, Between(2)] = 3
    finalists: Count = 2
    confirm_seeds: Annotated[int, Between(0)] = 3

    def __post_init__(self) -> None:
        require(self.max_minutes != 0, "search.max_minutes must be above 0. For no limit, set it to null.")

    @property
    def rungs(self) -> list[float]:
        """The shares of its run at which a trial is scored. The last is 1."""
        return [1 / self.reduction**cuts for cuts in range(self.cuts, -1, -1)]


@dataclass(frozen=True)
class Choices:
    key: str  # as it was typed, with any + before it
    texts: list[str]  # each value as an override writes it

    @property
    def values(self) -> list[Any]:
        return [value_of(parse(f"key={text}")) for text in self.texts]

    def override(self, value: Any) -> str:
        return f"{self.key}={self.texts[self.values.index(value)]}"

    def edge(self, value: Any) -> str | None:
        """Return the end that the value is at, if the choices are numbers with something between their ends."""
        values = self.values
        if len(values) < 3 or any(type(each) not in (int, float) for each in values):
            return None
        return "low" if value == min(values) else "high" if value == max(values) else None

    def as_dict(self) -> dict[str, Any]:
        return {"choices": self.values}


@dataclass(frozen=True)
class Range:
    key: str
    low: float  # both ends are included, and both are of type int if the values are
    high: float
    step: float | None
    log: bool

    def override(self, value: float) -> str:
        return f"{self.key}={value}"

    def rounded(self, value: float) -> float:
        """Keep three digits of a drawn value, or more in a narrow range, so that names and commands can be read."""
        if isinstance(self.low, int):
            return value
        narrowness = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = 12 if self.step else 3 + round(math.log10(max(narrowness, 1)))
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)

    def edge(self, value: float) -> str | None:
        if self.step and self.high - self.low < 1.5 * self.step:  # each of two values is at an end
            return None
        low, high, value = (math.log(each) if self.log else each for each in (self.low, self.high, value))
        place = (value - low) / (high - low)
        return "low" if place <= _EDGE else "high" if place >= 1 - _EDGE else None

    def as_dict(self) -> dict[str, Any]:
        return {"low": self.low, "high": self.high, "step": self.step, "log": self.log}


Space = dict[str, Choices | Range]


@dataclass(frozen=True)
class SearchPlan:
    settings: Halving
    space: Space
    fixed: list[str]  # the overrides that all trials share

    def overrides(self, values: dict[str, Any]) -> list[str]:
        return [*self.fixed, *(self.space[key].override(value) for key, value in values.items())]


def plan_search(settings: Halving, overrides: dict[str, Override]) -> SearchPlan:
    """`overrides` are by their keys."""
    space = {key: _dimension(key, override) for key, override in overrides.items() if override.is_sweep_override()}
    require(
        space, "A search needs a range or a choice, such as 'optim.lr=tag(log,interval(1e-4,0.1))' or model=gru,bag."
    )
    fixed = [str(override.input_line) for key, override in overrides.items() if key not in space]
    return SearchPlan(settings, space, fixed)


def _dimension(key: str, override: Override) -> Choices | Range:
    line, typed = override.input_line, override.get_key_element()
    require(
        key not in REPEAT_KEYS,
        f"{line}: a search would only find the luckiest {key}. Give one value. search.confirm_seeds adds seeds.",
    )
    require(
        affects_results(key) and key not in ("logger", "cluster"),
        f"{line}: {key} cannot change a score, so there is nothing to search for. Give one value.",
    )
    require(
        key not in ("monitor.metric", "monitor.mode"), f"{line}: all trials are ranked by one score. Give one value."
    )
    sweep: Any = override.value()
    log = "log" in sweep.tags
    require(sweep.tags <= {"log"}, f"{line}: the only tag that a search knows is log.")
    if override.is_choice_sweep():
        require(not log, f"{line}: the tag log applies only to an interval. Remove it.")
        texts = list(dict.fromkeys(override.sweep_string_iterator()))
        require(texts, f"{line} gives no value.")
        return Choices(typed, texts)
    if override.is_interval_sweep():
        low, high, step = sweep.start, sweep.end, 1 if isinstance(sweep.start, int) else None
    else:  # as in a grid, a range ends before its stop
        steps = (sweep.stop - sweep.start) / sweep.step if sweep.step else math.inf
        require(1 < steps < math.inf, f"{line} has no end, or fewer than two values. Check its ends and its step.")
        last = round(sweep.start + (math.ceil(round(steps, 9)) - 1) * sweep.step, 12)
        low, high = sorted([type(last)(sweep.start), last])
        step = abs(sweep.step)
        require(not log, f"{line}: the tag log applies only to an interval. For whole numbers, use int(interval(A,B)).")
    require(-math.inf < low < high < math.inf, f"{line}: the first end must be below the second, and both finite.")
    require(low > 0 or not log, f"{line}: with the tag log, both ends must be above 0.")
    return Range(typed, low, high, step, log)
