"""Queries with their matches, and any texts that do not match them. See docs/embeddings.md."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pyarrow as pa

from runner.data.cache import digest_texts
from runner.data.corpus import NEGATIVES
from runner.data.files import Wanted
from runner.data.files.strings import as_text, parsed, without_surrogates
from runner.data.parsers.table import Table
from runner.data.rows.cells import Cells
from runner.data.rows.parsed import Parsed
from runner.data.scratch import slices
from runner.data.source import ColumnNames
from runner.data.split import as_plain_text
from runner.errors import require

TEXT_LISTS = pa.large_list(pa.large_string())


@dataclass(kw_only=True)
class Pairs(Table):
    negative: ColumnNames = None

    def wanted(self, keys: Iterable[str]) -> list[Wanted]:
        keys = tuple(keys)
        trains = "target" in keys and not self.context.only_scored
        return super().wanted((*keys, "negative") if trains else keys)

    def parse(self, cells: Cells) -> Parsed:
        """Add the column NEGATIVES. It is there without data.negative too, for transforms to fill."""
        result, names = super().parse(cells), cells.names("data.negative")
        for name in names:
            require(
                name not in result.summary.columns.used,
                f"data.negative: '{name}' has another role. Name a column of texts that do not match.",
            )
        readers = {name: texts_in if cells.holds_lists(name) else lambda cell: [cell] for name in names}

        def lists(rows: pa.Table) -> pa.Array:
            by_row: list[list[str]] = [[] for _ in range(len(rows))]
            for name, read in readers.items():
                for own, cell in zip(by_row, as_plain_text(rows[name]).to_pylist(), strict=True):
                    own += filter(str.strip, read(cell))
            return pa.array(by_row, TEXT_LISTS)

        negatives = cells.scratch.column(lists(cells.table[part]) for part in slices(len(cells.table)))
        summary = result.summary
        if names:
            digested = [pa.chunked_array([[summary.digest]], pa.large_string()), *cells.table.select(names).columns]
            summary = replace(summary, digest=digest_texts(digested)[:16])
        return replace(
            result,
            summary=summary,
            rows=result.rows.append_column(NEGATIVES, negatives),
            columns=[*result.columns, NEGATIVES],
        )


def texts_in(cell: str) -> list[str]:
    """Return the distinct texts in a cell of a column that holds lists, or one empty text if it has none."""
    entries = parsed(cell)
    texts = map(without_surrogates, map(as_text, entries)) if isinstance(entries, list) else [cell]
    return list(dict.fromkeys(text for text in texts if text.strip())) or [""]
