"""Clips that cannot be used: each is named once, and too many of them stop the run."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.console import notice
from runner.errors import require, some_names


@dataclass
class Faults:
    share: float = 1.0  # data.max_unusable
    clips: int | None = None  # how many the data has; None when predicting, where nothing stops
    paths: set[str] = field(default_factory=set)

    def add(self, paths: Sequence[str], problem: str, remedy: str) -> None:
        new = [path for path in dict.fromkeys(paths) if path not in self.paths]
        if not new:
            return
        self.paths.update(new)
        notice(f"{len(new):,} {'clip' if len(new) == 1 else 'clips'} {problem}: {some_names(new, 10)}")
        require(
            self.clips is None or len(self.paths) <= self.share * self.clips + 1e-9,
            f"{len(self.paths):,} of {self.clips or 0:,} clips cannot be used, which is more than "
            f"data.max_unusable={self.share:g} of them. The latest is {new[-1]}. {remedy}, or raise data.max_unusable.",
        )
