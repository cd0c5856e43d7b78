"""How large a stream's windows have to be, so that few ranks wait for others.

A step never spans windows, and takes as long as its largest batch. The plan puts batches of like cost into one step,
so all the waiting in a window adds up to at most one step of the largest batches. A window that holds the work of 32
such steps therefore leaves about 3% of the ranks' time idle, or less.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from runner.console import notice
from runner.data.corpus import Corpus
from runner.data.encoding import Encoding
from runner.data.padding import Padding
from runner.data.streams import mixture
from runner.data.streams.passes import text_bytes

_STEPS_A_WINDOW = 32
LARGEST_SCALE = 256  # 1 GB of text, which every rank holds with its tokens
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 512 << 10


def window_scale(corpus: Corpus, encoding: Encoding, padding: Padding, batches_a_step: int) -> int:
    """Return how many times the usual rows and bytes a window holds, going by a sample of the training rows.

    It depends on ranks x accumulation and not on the ranks alone, so both ways to a large step train alike.
    """
    if batches_a_step == 1:
        return 1
    texts = encoding.target.text_columns(corpus.columns)
    sample = _sample(corpus.train, texts)
    lengths = encoding.encode(sample).lengths
    kept = padding.kept(lengths)
    positions = np.maximum((lengths if encoding.target.splits_long_inputs else kept).sum(axis=1), 1).sum()
    widths = padding.rounded(padding.limits) if padding.packs else padding.rounded(kept).max(axis=0)
    largest_batch = padding.budget or (padding.batch_size or 1) * max(widths.sum(), 1)

    samples_needed = _STEPS_A_WINDOW * batches_a_step * largest_batch / positions
    windows_a_sample = max(len(sample) / mixture.WINDOW_ROWS, _text_bytes(sample, texts) / mixture.WINDOW_BYTES)
    scale = max(1, round(samples_needed * windows_a_sample))
    if scale > LARGEST_SCALE:
        notice(
            f"The largest window holds only about {_STEPS_A_WINDOW * LARGEST_SCALE / scale:.2g} steps of this size, so "
            "ranks may wait for each other. `inspect` shows how long. Smaller batches or less accumulation mend it."
        )
    return min(scale, LARGEST_SCALE)


def _sample(rows: pa.Table, texts: Sequence[str]) -> pa.Table:
    """Take rows at even distances, so that every source has its part."""
    count = min(len(rows), _SAMPLE_ROWS, 1 + _SAMPLE_BYTES * len(rows) // max(_text_bytes(rows, texts), 1))
    return rows.take(np.arange(count) * len(rows) // count)


def _text_bytes(rows: pa.Table, texts: Sequence[str]) -> int:
    return int(text_bytes(rows, texts).sum())
