"""How often each class is there, is predicted, and is predicted rightly, and what it is mistaken for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from runner.tasks.base import OutputFile

_LINES_LOGGED = 1000


@dataclass
class ClassCounts:
    present: Counter[str]
    predicted: Counter[str]
    right: Counter[str]
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # by the true and the predicted class

    @classmethod
    def of(cls, truth: Iterable[str], predicted: Iterable[str]) -> "ClassCounts":
        """Count rows that have one class each."""
        counts = cls(Counter(), Counter(), Counter())
        for (true, guess), rows in Counter(zip(truth, predicted, strict=True)).items():
            counts.present[true] += rows
            counts.predicted[guess] += rows
            if true == guess:
                counts.right[true] = rows
            else:
                counts.confusions[true, guess] = rows
        return counts

    def f1(self, label: str) -> float | None:
        either = self.present[label] + self.predicted[label]
        return 2 * self.right[label] / either if either else None

    def files(self) -> list[OutputFile]:
        tables = {"classes.csv": self.by_class(), "confusions.csv": self.commonest_confusions()}
        return [
            OutputFile(
                name, header, lines, [[None if cell == "" else cell for cell in line] for line in lines[:_LINES_LOGGED]]
            )
            for name, (header, lines) in tables.items()
            if lines
        ]

    def by_class(self) -> tuple[list[str], list[list[Any]]]:
        """Return a header and a row for each class, the lowest F1 first. A share of nothing is an empty cell."""

        def share(part: int, whole: int) -> float | str:
            return round(part / whole, 6) if whole else ""

        rows = []
        for label in self.present + self.predicted:
            right, present, predicted = self.right[label], self.present[label], self.predicted[label]
            f1 = round(self.f1(label) or 0.0, 6)
            rows.append([label, share(right, predicted), share(right, present), f1, present])
        return ["label", "precision", "recall", "f1", "support"], sorted(rows, key=lambda row: (row[3], row[0]))

    def commonest_confusions(self) -> tuple[list[str], list[list[Any]]]:
        ordered = sorted(self.confusions.items(), key=lambda item: (-item[1], item[0]))
        return ["true", "predicted", "count"], [[*pair, count] for pair, count in ordered]
