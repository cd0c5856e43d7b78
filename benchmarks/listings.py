"""A table with the columns of Kaggle's Mercari train.tsv, of any length, made from real text.

A text is short runs of real words from random places. Some words are replaced by coined ones, drawn from a power law
with no last word, so the vocabulary keeps growing with the rows as a real one does.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.items import steps_within

_ROWS_AT_ONCE = 50_000
_RUN_WORDS = 6
_COINED_SHARE = 0.11
_TAIL = 0.12  # the chance that a coined word's rank exceeds r is r ** -_TAIL
_HEADER = "train_id name item_condition_id category_name brand_name price shipping item_description"


class _Writer:
    def __init__(self, real: pa.Array) -> None:
        words = pc.utf8_split_whitespace(real).flatten()
        self.rng, self.words = np.random.default_rng(0), words.filter(pc.not_equal(words, ""))
        distinct = pc.unique(self.words)
        self.heads, self.tails = pc.utf8_slice_codeunits(distinct, 0, 4), pc.utf8_slice_codeunits(distinct, -4)

    def coined(self, ranks: np.ndarray) -> pa.Array:
        """The start of one real word and the end of another: the same two for the same rank."""
        mixed = ranks.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        head, tail = ((mixed >> np.uint64(shift)) % np.uint64(len(self.heads)) for shift in (40, 16))
        return pc.binary_join_element_wise(self.heads.take(head), self.tails.take(tail), "")

    def texts(self, lengths: np.ndarray) -> pa.Array:
        total = int(lengths.sum())
        runs = np.full(-(-total // _RUN_WORDS), _RUN_WORDS)
        places = np.repeat(self.rng.integers(len(self.words) - _RUN_WORDS, size=len(runs)), runs) + steps_within(runs)
        replaced = self.rng.random(total) < _COINED_SHARE
        ranks = np.minimum(self.rng.pareto(_TAIL, replaced.sum()), 2.0**62)
        words = pc.replace_with_mask(self.words.take(places[:total]), pa.array(replaced), self.coined(ranks))
        return pc.binary_join(pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), words), " ")

    def names(self, count: int, kinds: int, offset: int) -> pa.Array:
        ranks = np.floor(kinds ** self.rng.random(count)) + offset
        return pc.replace_substring(self.coined(ranks), '"', "")

    def rows(self, start: int, count: int) -> pa.Array:
        rng = self.rng
        category = self.names(count, 1300, 10_000)
        columns = [
            pa.array(np.arange(start, start + count)),
            _quoted(self.texts(rng.integers(2, 8, count))),
            pa.array(rng.integers(1, 6, count)),
            pc.binary_join_element_wise(category, category, category, "/"),
            pc.if_else(pa.array(rng.random(count) < 0.43), "", self.names(count, 4800, 0)),
            pa.array(np.round(rng.lognormal(2.9, 0.75, count))),
            pa.array(rng.integers(2, size=count)),
            _quoted(self.texts(np.clip(rng.lognormal(2.75, 1.05, count).round(), 1, 245).astype(int))),
        ]
        return pc.binary_join_element_wise(*(each.cast(pa.string()) for each in columns), "\t")


def _quoted(texts: pa.Array) -> pa.Array:
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring(texts, '"'), quoted, texts)


def write_listings(path: Path, rows: int, real: pa.Array) -> None:
    writer = _Writer(real)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        print(*_HEADER.split(), sep="\t", file=file)
        for start in range(0, rows, _ROWS_AT_ONCE):
            print("\n".join(writer.rows(start, min(_ROWS_AT_ONCE, rows - start)).to_pylist()), file=file)
