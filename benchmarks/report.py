"""From repeated samples to medians, ratios and verdicts, and from those to Markdown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Sample = dict[str, Any]
Samples = dict[str, list[Sample]]  # by contender, one a repeat
Unit = Literal["x", "s", "GB", "of theirs", "worse"]  # a speed-up should be high, and the others low


@dataclass
class Line:
    work: str
    against: str
    ours: str
    theirs: str
    values: list[float]  # one a repeat
    unit: Unit
    must: float | None = None
    aim: float | None = None
    qualifies: bool = True  # false where a condition of the target fails, whatever the speed

    def reaches(self, target: float) -> bool:
        median = statistics.median(self.values)
        return self.qualifies and (median >= target if self.unit == "x" else median <= target)

    def cells(self) -> list[str]:
        sign = "" if self.unit == "x" else " "
        targets = [
            "" if each is None else f"{each:g}{sign}{self.unit}: {'held' if self.reaches(each) else '**missed**'}"
            for each in (self.must, self.aim)
        ]
        return [self.work, self.against, self.ours, self.theirs, spread(self.values, sign + self.unit), *targets]


@dataclass
class Result:
    lines: list[Line]
    note: str  # the sizes, and what else was seen
    samples: Samples = field(default_factory=dict)
    text: str = ""  # Markdown to follow the table


def column(samples: Sequence[Sample], key: str) -> list[float]:
    return [each[key] for each in samples]


def median(samples: Sequence[Sample], key: str) -> float:
    return statistics.median(column(samples, key))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.3g}".rstrip(".")


def spread(values: Sequence[float], unit: str = "") -> str:
    return f"{number(statistics.median(values))}{unit} ({number(min(values))} to {number(max(values))})"


def speedup(
    work: str,
    against: str,
    ours: Sequence[Sample],
    theirs: Sequence[Sample],
    must: float | None,
    aim: float | None,
    rate: str = "",
) -> Line:
    """By `rate`, which names the unit of the samples' rates, or else by their seconds.

    Each repeat gives its own ratio, so that a machine that slows down during the sitting slows both sides of it.
    """
    key, unit = ("rate", rate) if rate else ("seconds", "s")
    above, below = (ours, theirs) if rate else (theirs, ours)
    ratios = [a[key] / b[key] for a, b in zip(above, below, strict=True)]
    figures = [f"{number(median(each, key))} {unit}" for each in (ours, theirs)]
    return Line(work, against, figures[0], figures[1], ratios, "x", must, aim)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def phase_table(title: str, samples: Sequence[Sample]) -> str:
    phases = {name: statistics.median(each["phases"][name] for each in samples) for name in samples[0]["phases"]}
    total = sum(phases.values())
    rows = [[name, f"{1000 * each:.2f}", f"{each / total:.1%}"] for name, each in {**phases, "all": total}.items()]
    return table([title, "ms", "share"], rows)


def markdown(saved: dict[str, dict[str, Any]]) -> str:
    """`saved` holds, by row, a Result's fields and the `conditions` under which it was measured."""
    header = ["work", "against", "ours", "theirs", "median (least to most)", "must", "aim"]
    lines = [Line(**line).cells() for row in saved.values() for line in row["lines"]]
    by_conditions: dict[str, list[str]] = {}
    for name, row in saved.items():
        by_conditions.setdefault(row["conditions"], []).append(f"`{name}`")
    parts = [
        table(header, lines),
        *(
            f"{each}." if len(by_conditions) == 1 else f"{', '.join(names)}: {each}."
            for each, names in by_conditions.items()
        ),
        "\n".join(f"- `{name}`: {row['note']}" for name, row in saved.items()),
        *(row["text"] for row in saved.values() if row["text"]),
    ]
    return "\n\n".join(parts) + "\n"
