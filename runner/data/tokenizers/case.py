"""Whether a tokenizer keeps the case of its texts."""

from typing import Literal

import numpy as np
import pyarrow as pa

Lowercase = bool | Literal["auto"]
_TEXTS_SAMPLED = 2000


def settle_lowercase(lowercase: Lowercase, texts: pa.ChunkedArray) -> bool:
    """Decide `auto`: prose is lowercased, but in unbroken strings such as SMILES a capital is another symbol."""
    if lowercase != "auto":
        return lowercase is True
    places = np.linspace(0, len(texts) - 1, min(len(texts), _TEXTS_SAMPLED)).astype(int)
    word_counts = [len(texts[place].as_py().split(maxsplit=1)) for place in places]
    return word_counts.count(2) > word_counts.count(1)
