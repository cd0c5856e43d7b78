"""The transform of `refresh=hard_negatives`: the model picks the wrong matches that it takes for right ones."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.corpus import NEGATIVES, Columns
from runner.data.parsers.pairs import TEXT_LISTS
from runner.errors import Count, require

_CELLS_AT_ONCE = 4_000_000  # queries times matches


def hard_negatives(
    table: pa.Table, rng: np.random.Generator, model: Any, columns: Columns, count: Count = 1, among: Count = 10
) -> pa.Table:
    """Give each row `count` more negatives, drawn from the window's `among` wrong matches nearest to its query."""
    from scipy.sparse import csr_array

    require(NEGATIVES in table.column_names, "refresh=hard_negatives is for queries and their matches. Use data=pairs.")
    require(count <= among, f"hard_negatives cannot draw count={count} from among={among}. Raise among.")
    sides = (pc.dictionary_encode(table[name].combine_chunks()) for name in (columns.text[0], columns.target[0]))
    (queries, query), (matches, match) = ((side.dictionary.to_pylist(), side.indices.to_numpy()) for side in sides)
    of_queries, of_matches = model.embed(queries), model.embed(matches, matches=True)
    right, negatives = csr_array((np.ones(len(table), bool), (query, match))), table[NEGATIVES].to_pylist()
    as_match = pc.index_in(pa.array(queries), pa.array(matches)).to_pylist()
    size, among = max(1, _CELLS_AT_ONCE // len(matches)), min(among, len(matches))
    for block in np.split(np.arange(len(table)), range(size, len(table), size)):
        distances = np.where(right[query[block]].toarray(), np.inf, -of_queries[query[block]] @ of_matches.T)
        for row, own in zip(block, distances, strict=True):
            if (itself := as_match[query[row]]) is not None:
                own[itself] = np.inf
            nearest = np.sort(np.argpartition(own, among - 1)[:among])
            drawn = rng.permutation(nearest[own[nearest] < np.inf])[:count]
            negatives[row] = [*(negatives[row] or ()), *(matches[place] for place in drawn)]
    return table.set_column(table.column_names.index(NEGATIVES), NEGATIVES, pa.array(negatives, TEXT_LISTS))
