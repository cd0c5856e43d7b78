"""A table of clips, and what can be told of them only once the features and the vocabulary are settled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.console import notice
from runner.data.audio.alphabet import Alphabet
from runner.data.audio.faults import Faults, some_of
from runner.data.audio.features import Extracted, Features, Hearing, LogMel
from runner.data.audio.normalize import Normalizer
from runner.data.audio.speech import TOO_LONG_REMEDY, Speech
from runner.data.corpus import SECONDS
from runner.data.encoders.tokenizer import Tokenizer
from runner.data.items import Items, Tokens
from runner.data.padding import Padding
from runner.data.sources.table_corpus import TableCorpus
from runner.errors import require

if TYPE_CHECKING:
    from runner.data.encoders.encoding import Encoding

_SAMPLE_RATE, _MEL_BINS = 16_000, 80


@dataclass(kw_only=True)
class SpeechCorpus(TableCorpus):
    normalizer: Normalizer
    sample_rate: int | None
    mel_bins: int | None
    faults: Faults  # those that the headers showed

    def speech(self, hearing: Hearing, tokenizer: Tokenizer) -> Speech:
        features: Features
        if hearing.pretrained is None:
            features = LogMel.of(self.sample_rate or _SAMPLE_RATE, self.mel_bins or _MEL_BINS, hearing.subsample)
        else:
            for key in ("sample_rate", "mel_bins"):
                require(getattr(self, key) is None, f"data.{key} cannot apply: a pretrained model brings its own.")
            features = Extracted.of(hearing.pretrained, hearing.revision, hearing.adapter)
        normalizer = self.normalizer
        if normalizer.case == "auto":
            capitals = isinstance(tokenizer, Alphabet) and tokenizer.writes_capitals()
            normalizer = replace(normalizer, case="upper" if capitals else "lower")
        return Speech(features, normalizer)

    def usable_with(self, encoding: "Encoding", paddings: Sequence[Padding]) -> "SpeechCorpus":
        speech, (audio,) = encoding.speech, self.columns.audio
        assert speech is not None
        # A copy: the jobs of a sweep share this corpus, and their models subsample differently.
        speech.faults = replace(self.faults, paths=set(self.faults.paths))
        items = encoding.encode(self.train)
        _tell_of_unknown_characters(items, encoding.tokenizer)
        unalignable = speech.unalignable(items)
        paths = self.train[audio].filter(unalignable).to_pylist()
        speech.faults.add(paths, "left out of training (transcript too long for its frames)", TOO_LONG_REMEDY)
        for rows in (self.val, self.test):
            paths = rows[audio].filter(speech.unalignable(encoding.encode(rows))).to_pylist()
            speech.faults.add(paths, "in WER and CER but not in the loss (transcript too long)", TOO_LONG_REMEDY)

        limit = max(each.longest_whole for each in paddings)
        over = (items.lengths[:, 0] > limit) & ~unalignable
        about = f"longer than the padding's limit of {limit / speech.features.steps_per_second:.4g} s"
        require(
            not (over | unalignable).all(),
            f"No clip is left to train on: {over.sum():,} are {about}, and audio is never cut. Raise "
            "padding.max_length or padding.batch_tokens; write seconds as in 15s."
            if over.any()
            else f"No clip is left to train on: every transcript is too long for its frames. {TOO_LONG_REMEDY}.",
        )
        if over.any():
            named = some_of(self.train[audio].filter(over).to_pylist())
            notice(f"Left out {over.sum():,} of {len(over):,} training clips ({about}): {named}")
        train = self.train.filter(~(over | unalignable))
        more = Counter(transcript_too_long=int(unalignable.sum()), over_max_length=int(over.sum()))
        epoch_rows = len(train) if self.whole_epochs else self.epoch_rows
        return replace(self, train=train, epoch_rows=epoch_rows, dropped=dict(Counter(self.dropped) + more))

    def facts(self) -> dict[str, Any]:
        splits = {"train": self.train, "val": self.val, "test": self.test}
        hours = {f"data/{name}_hours": float(np.sum(rows[SECONDS].to_numpy())) / 3600 for name, rows in splits.items()}
        return super().facts() | hours


def _tell_of_unknown_characters(items: Items, tokenizer: Tokenizer) -> None:
    assert isinstance(items.target, Tokens)
    if isinstance(tokenizer, Alphabet) and (unknown := items.target.values == tokenizer.unknown_id).any():
        notice(
            f"{unknown.sum():,} of the training transcripts' {len(unknown):,} characters are not in the vocabulary of "
            f"{tokenizer.name}, which cannot write them. tokenizer=char fits a new one, with a new head."
        )
