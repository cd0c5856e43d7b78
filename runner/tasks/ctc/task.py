"""Transcription by connectionist temporal classification, decoded greedily. The pad token is the blank."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from runner.console import notice
from runner.data.audio.effects import Clip
from runner.data.batch import Batch, Padded
from runner.data.corpus import Corpus
from runner.data.encoding import Encoding
from runner.data.fields.target import Skipped
from runner.errors import UsageError, import_extra, require
from runner.models.base import roll
from runner.models.host import on_host, send
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import Metrics, Scored, Task
from runner.tasks.ctc.target import NOT_IN_LOSS, TOO_LONG_REMEDY

_UNREADABLE_REMEDY = "Replace the files"
_CLIPS_A_CLASS = 5  # with this many for each distinct transcript, those may be names of classes


class Steps(NamedTuple):
    log_probabilities: Tensor  # [B, T', tokens], each row's real steps first
    lengths: Tensor  # [B]


class Ctc(Task):
    """A prediction is a transcript, or None for a clip that could not be decoded."""

    kind = "ctc"
    monitor = "wer"
    directions = {"wer": "min", "cer": "min"}
    per_step = True
    skipped_key = "data/skipped_clips"

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self.tokenizer = encoding.tokenizer
        self._distance = import_extra("rapidfuzz.distance", "audio").Levenshtein.distance

    def check_data(self, corpus: Corpus) -> None:
        super().check_data(corpus)
        (column,) = corpus.columns.target
        distinct = pc.count_distinct(corpus.train[column]).as_py()
        if "data.task" not in self.settings.given and distinct * _CLIPS_A_CLASS <= len(corpus.train):
            notice(
                f"'{column}' has only {distinct:,} distinct values, which the model learns to spell as transcripts. "
                "If they are classes, such as speakers or commands, set data.task=multiclass."
            )

    @property
    def num_outputs(self) -> int:
        return self.tokenizer.size

    def shaped(self, logits: Any, batch: Batch) -> Steps:
        """Accept (logits, lengths), or logits alone, whose real steps are then in proportion to the input's."""
        (field,) = batch.fields.values()
        logits, lengths = logits if isinstance(logits, tuple) and len(logits) == 2 else (logits, None)
        height, width = field.mask.shape
        if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.shape[::2] != (height, self.num_outputs):
            got = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UsageError(
                f"The model gave {got}, and CTC needs logits of shape [{height}, steps, {self.num_outputs}] (rows, "
                "steps, tokens). Give its constructor a `num_outputs` parameter, and return logits or logits, lengths."
            )
        if lengths is None:
            lengths = send(-(-on_host(field.mask).sum(1) * logits.shape[1] // width), logits.device)
        require(
            isinstance(lengths, Tensor) and lengths.shape == (height,) and on_host(lengths).max() <= logits.shape[1],
            f"The model's second output must be each row's number of real output steps, {logits.shape[1]} at most.",
        )
        lengths = lengths.long().to(logits.device)
        if field.side == "left":
            logits = roll(logits.contiguous(), -lengths[:, None])
        return Steps(logits.float().log_softmax(-1), lengths)

    def losses(self, logits: Steps, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each transcript's summed loss and its tokens, or 0 for a clip that is unreadable or too short."""
        target, (scores, lengths) = batch.target, logits
        assert isinstance(target, Padded)
        usable = _alignable(target, lengths) & on_host(intact_rows(batch))
        counts = on_host(target.mask).sum(1) * usable
        # Only the CPU has a repeatable backward pass for it, and Apple's GPUs have none.
        device = scores.device
        needs_cpu = torch.are_deterministic_algorithms_enabled() or device.type == "mps"
        scores, wanted = (tensor.cpu() if needs_cpu else tensor for tensor in (scores, target.values))
        losses = functional.ctc_loss(
            scores.transpose(0, 1), wanted, on_host(lengths).clamp(min=1), counts, self.tokenizer.pad_id, "none"
        )
        return losses.to(device) * send(usable, device), send(counts, device)

    def divergence(self, first: Steps, second: Steps, batch: Batch) -> Tensor:
        """Return each clip's mean over its frames."""
        gaps = super().divergence(first.log_probabilities, second.log_probabilities, batch)
        real = torch.arange(gaps.shape[1], device=gaps.device) < first.lengths[:, None]
        return torch.where(real, gaps, 0).sum(1) / first.lengths.clamp(min=1)

    def skipped_rows(self, logits: Steps, batch: Batch) -> list[Skipped]:
        assert isinstance(batch.target, Padded)
        intact, rows = on_host(intact_rows(batch)), on_host(batch.rows)
        unfit = ~intact | ~_alignable(batch.target, logits.lengths)
        if not unfit.any():
            return []
        table = batch.position.step.window.table
        unreadable = clip_paths(self.encoding, table, rows[~intact].tolist())
        too_long = clip_paths(self.encoding, table, rows[unfit & intact].tolist())
        return [
            Skipped(unreadable, "left out of the loss (cannot be decoded)", _UNREADABLE_REMEDY),
            Skipped(too_long, "left out of the loss (transcript too long)", TOO_LONG_REMEDY),
        ]

    def predict(self, logits: Steps, batch: Batch) -> np.ndarray:
        best = logits.log_probabilities.argmax(-1).cpu().numpy()
        transcripts = np.full(len(best), None, dtype=object)
        for row, (length, intact) in enumerate(zip(logits.lengths.tolist(), intact_rows(batch).tolist(), strict=True)):
            if intact:
                ids = best[row, :length]
                kept = (np.diff(ids, prepend=-1) != 0) & (ids != self.tokenizer.pad_id)
                transcripts[row] = self.tokenizer.decode(ids[kept].tolist()).strip()
        return transcripts

    def unanswered(self, scored: Scored, rows: pa.Table) -> list[str]:
        return clip_paths(self.encoding, rows, [row for row, text in enumerate(scored.predictions) if text is None])

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        """Divide the whole split's errors by all its words or characters. This is not a mean of each clip's rate."""
        errors = self._errors(*self._texts(scored, rows)).T
        return {"wer": RowMetric.of("ratio", *errors[:2]), "cer": RowMetric.of("ratio", *errors[2:])}

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        words = sum(len(text.split()) for text in self.target.truth(rows))
        return super().metrics(scored, rows) | {"words": words, "not_in_loss": int((scored.counts == 0).sum())}

    def report(self, scored: Scored, rows: pa.Table) -> Metrics:
        unreadable = self.unanswered(scored, rows)
        self.target.report_skipped(Skipped(unreadable, "scored as silence (cannot be decoded)", _UNREADABLE_REMEDY))
        too_long = clip_paths(self.encoding, rows, np.flatnonzero(scored.counts == 0).tolist())
        self.target.report_skipped(Skipped(too_long, NOT_IN_LOSS, TOO_LONG_REMEDY))
        return super().report(scored, rows)

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        return ["prediction"], [[text or ""] for text in scored.predictions]

    def badness(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        """Rank the clips by their WER, and those with an equal one by their CER."""
        errors = self._errors(*self._texts(scored, rows))
        return errors[:, 0] / np.maximum(errors[:, 1], 1) + 1e-6 * errors[:, 2] / np.maximum(errors[:, 3], 1)

    def as_scored(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        texts = self._texts(scored, rows)
        header = ["reference", "hypothesis", "word_errors", "words", "character_errors", "characters"]
        return header, [[*pair, *errors] for *pair, errors in zip(*texts, self._errors(*texts).tolist(), strict=True)]

    def _texts(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[str]]:
        """Return the references and the outputs.

        References come from the table and not from their tokens, so a character outside the vocabulary counts.
        """
        references = self.target.truth(rows)
        unknown = "" if self.tokenizer.unknown_id is None else self.tokenizer.decode([self.tokenizer.unknown_id])
        written = [text or "" for text in scored.predictions]
        # One wrong character, where [UNK] would be five, or a word of its own once its brackets are removed.
        written = [text.replace(unknown, "\ufffd") for text in written] if unknown else written
        return references, [self.target.normalizer.folded(text) for text in written]

    def _errors(self, references: Sequence[str], hypotheses: Sequence[str]) -> np.ndarray:
        """Count the word errors, words, character errors and characters of each row, as int [rows, 4]."""
        errors = [
            (self._distance(true.split(), heard.split()), len(true.split()), self._distance(true, heard), len(true))
            for true, heard in zip(references, hypotheses, strict=True)
        ]
        return np.array(errors, dtype=np.int64).reshape(-1, 4)


def clip_paths(encoding: Encoding, rows: pa.Table, places: list[int]) -> list[str]:
    return [Clip.of(rows[encoding.columns.audio[0]][place].as_py()).path for place in places]


def _alignable(target: Padded, lengths: Tensor) -> Tensor:
    """The answer is on the host."""
    values, mask = on_host(target.values), on_host(target.mask)
    repeats = (values[:, 1:] == values[:, :-1]) & mask[:, 1:]
    return mask.sum(1) + repeats.sum(1) <= on_host(lengths)


def intact_rows(batch: Batch) -> Tensor:
    """Mark the rows whose input could be read, which is all of them unless a clip failed to decode."""
    (field,) = batch.fields.values()
    rows = batch.rows
    return send(torch.ones(len(rows), dtype=torch.bool), rows.device) if field.intact is None else field.intact
