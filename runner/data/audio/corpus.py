"""A table of clips, with the settings that the audio and transcript fields are fitted from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.data.audio.faults import Faults
from runner.data.audio.normalize import Normalizer
from runner.data.corpus import SECONDS
from runner.data.sources.table_corpus import TableCorpus


@dataclass(kw_only=True)
class SpeechCorpus(TableCorpus):
    normalizer: Normalizer
    sample_rate: int | None
    mel_bins: int | None
    faults: Faults  # those that the headers showed

    def facts(self) -> dict[str, Any]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        hours = {f"data/{name}_hours": float(np.sum(rows[SECONDS].to_numpy())) / 3600 for name, rows in splits.items()}
        return super().facts() | hours
