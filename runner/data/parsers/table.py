"""Any table, whose inputs are texts, a pair of texts, categories and numbers. See docs/tables.md."""

from dataclasses import dataclass
from typing import ClassVar

from runner.data.source import ColumnNames, Source, listed
from runner.errors import require


@dataclass(kw_only=True)
class Table(Source):
    pair: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None

    input_keys: ClassVar[tuple[str, ...]] = ("pair", "text", "categorical", "numeric")

    def __post_init__(self) -> None:
        require(
            len(listed(self.pair)) in (0, 2), "data.pair takes two columns, as in 'data.pair=[premise,hypothesis]'."
        )
        super().__post_init__()


@dataclass(kw_only=True)
class TableMix(Table):
    """Tables that are all named under `sources`. The keys beside those serve each that does not set its own."""

    def __post_init__(self) -> None:
        is_one_table = self.context.member or self.context.only_scored  # evaluate reads its file with a member's keys
        require(self.sources or is_one_table, "data.sources is empty. Add one with +data.sources.NAME.path=FILE.")
        super().__post_init__()
