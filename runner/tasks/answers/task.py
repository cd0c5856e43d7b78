"""Answering with a text, by a decoder or as the rest of a prompt. It is scored on its loss and on what it writes."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.console import notice
from runner.data.audio.normalize import Normalizer
from runner.data.batch import Batch, Padded
from runner.data.corpus import ID
from runner.data.encoding import Encoding
from runner.data.fields.target import IGNORED, Skipped
from runner.data.padding import Padding
from runner.data.split import choose_rows, hash_rows
from runner.errors import UsageError, require
from runner.models.base import Model, StepLosses
from runner.models.host import Counted, on_host
from runner.models.search import Search
from runner.runs.row_metrics import RowMetric
from runner.tasks.answers.decoder import DecoderField
from runner.tasks.answers.metrics import (
    group_references,
    signatures,
    text_metrics,
    wer_by_row,
)
from runner.tasks.base import Findings, Metrics, OutputFile, Scored, Task, sum_by_item
from runner.tasks.ctc.task import clip_paths, intact_rows
from runner.tasks.language_model.task import checked_output, perplexity
from runner.tasks.settings import Generation, TaskSettings
from runner.tasks.writing import Output, RankShare, answer_rows, continue_prompts, group_inputs

_OUTPUTS_LOGGED = 1000
_OF_TEXTS = ("exact", "bleu", "bleu_lowercase", "chrf")
_OTHER_RESULTS = ("loss", "wer", "tokens", "not_in_loss", "inputs", "decoded")


class Seq2Seq(Task):
    """A prediction is an Output, or None for a row that generate.rows left out."""

    kind = "seq2seq"
    directions = {**dict.fromkeys(_OF_TEXTS, "max"), "perplexity": "min", "hit_limit": "min"}
    per_step = True
    always_writes = True

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self.causal = not isinstance(self.target, DecoderField)
        self.skipped_key = "data/skipped_clips" if encoding.columns.audio else None

    def configure(self, settings: TaskSettings) -> None:
        super().configure(settings)
        for name in self.generation.metrics:
            is_taken = name in self.directions or name in _OTHER_RESULTS
            require(not is_taken, f"generate.metrics.{name} would replace a built-in result. Choose another name.")
        if self.decodes and self.encoding.columns.audio:
            self.monitor = "wer"
        elif self.decodes and not self.causal and self.target.start is None:
            self.monitor = "chrf"  # from nothing, a model's loss turns up while its answers still improve

    @property
    def generation(self) -> Generation:
        return self.settings.generate

    @property
    def needs_logits(self) -> bool:
        return False

    @property
    def decodes(self) -> bool:
        return self.generation.rows != 0

    @property
    def all_directions(self) -> dict[str, Any]:
        own = {name: getattr(metric, "direction", None) for name, metric in self.generation.metrics.items()}
        stated = {name: way for name, way in own.items() if way in ("min", "max")}
        return super().all_directions | ({"wer": "min"} if self.encoding.columns.audio else {}) | stated

    @property
    def num_outputs(self) -> int:
        return self.encoding.tokenizer.size

    def shaped(self, logits: Any, batch: Batch) -> Any:
        return checked_output(logits, batch, self.num_outputs) if self.causal else logits.float()

    def losses(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.causal:
            return _answer_losses(logits, batch)
        target = batch.target
        assert isinstance(target, Padded)
        counted = target.mask & intact_rows(batch)[:, None]
        wanted = target.values.masked_fill(~counted, IGNORED)
        losses = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        return losses.view_as(wanted).sum(1), counted.sum(1)

    def skipped_rows(self, logits: Any, batch: Batch) -> list[Skipped]:
        if not self.encoding.columns.audio or (intact := on_host(intact_rows(batch))).all():
            return []
        paths = clip_paths(self.encoding, batch.position.step.window.table, on_host(batch.rows)[~intact].tolist())
        return [Skipped(paths, "left out of the loss (cannot be decoded)", "Replace the files")]

    def predict(self, logits: Any, batch: Batch) -> np.ndarray:
        return np.full(len(batch.rows), None, dtype=object)

    def search(self) -> Search:
        return Search(self.generation.max_length, list(self.target.stop_ids), self.generation.beams)

    def write(
        self, model: Model, rows: pa.Table, padding: Padding, settings: Search, share: RankShare = (0, 1)
    ) -> dict[int, Output]:
        if not self.causal:
            return answer_rows(model, self.encoding, rows, padding, settings, share)
        prompts = self.target.prompts(rows, padding, settings.max_length)
        return continue_prompts(model, prompts, padding, settings, self.target.decode, share)

    def decode_split(
        self, model: Model, rows: pa.Table, padding: Padding, split: str, share: RankShare
    ) -> dict[int, Any]:
        """Decode each chosen input once. The choice goes by the inputs alone, so all runs are scored on the same."""
        most = self.generation.most_rows(split, pretrained=self.causal or self.target.start is not None)
        if most == 0 or not len(rows):
            return {}
        columns = self.encoding.columns
        groups = group_inputs(rows, columns.inputs)
        distinct = rows.take([group[0] for group in groups])
        # A clip goes by its transcript, since its path changes when the data is moved.
        chosen = choose_rows(hash_rows(distinct.select(columns.text or columns.target).columns, 0), most)
        outputs = self.write(model, distinct.take(chosen), padding, self.search(), share)
        return {place: output for number, output in outputs.items() for place in groups[chosen[number]]}

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        places, outputs, references = self._decoded(scored, rows)
        metrics = {}
        if texts := [output.text for output in outputs]:
            metrics = text_metrics(texts, references)
            if self.encoding.columns.audio:
                metrics["wer"] = wer_by_row(texts, references, Normalizer(**self.target.normalizer))
        return {"perplexity": perplexity(scored), **{name: metric.at(places) for name, metric in metrics.items()}}

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        metrics = super().metrics(scored, rows)
        metrics |= {"tokens": int(scored.counts.sum()), "not_in_loss": int((scored.counts == 0).sum())}
        if not self.decodes:
            return metrics
        _, outputs, references = self._decoded(scored, rows)
        metrics |= {"inputs": len(group_references(rows, self.encoding.columns)[0]), "decoded": len(outputs)}
        if not outputs:
            of_speech = ["wer"] if self.encoding.columns.audio else []
            return metrics | dict.fromkeys([*_OF_TEXTS, *of_speech, "hit_limit", *self.generation.metrics])
        texts = [output.text for output in outputs]
        metrics["hit_limit"] = sum(output.hit_limit for output in outputs) / len(outputs)
        for name, metric in self.generation.metrics.items():
            value = metric(list(texts), [list(own) for own in references])
            if not hasattr(value, "__float__"):
                raise UsageError(f"generate.metrics.{name} gave a {type(value).__name__}. It has to return one number.")
            metrics[name] = float(value)
        return metrics

    def unanswered(self, scored: Scored, rows: pa.Table) -> list[str]:
        places = [place for place, output in enumerate(scored.predictions) if output and not output.readable]
        return clip_paths(self.encoding, rows, places)

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        return ["prediction"], [[output.text if output else ""] for output in scored.predictions]

    def badness(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        """Rank the rows by their loss, with those that were not decoded last."""
        losses = super().badness(scored, rows)
        return np.where(scored.predictions.astype(bool), losses, -1 / (1 + losses))

    def after_test(self, scored: Scored, rows: pa.Table) -> Findings:
        """Give each decoded input with its output and references, as JSON Lines, which keep every text exactly."""
        places, outputs, references = self._decoded(scored, rows)
        if not outputs:
            return Findings()
        if (inputs := len(group_references(rows, self.encoding.columns)[0])) > len(outputs):
            notice(
                f"The test scores of the outputs stand on {len(outputs):,} of {inputs:,} inputs. For all of them, "
                "set generate.rows=null."
            )
        if cut := sum(output.hit_limit for output in outputs):
            notice(f"{cut:,} of {len(outputs):,} test outputs hit the length limit. generate.max_length sets it.")
        unreadable = Skipped(self.unanswered(scored, rows), "scored as silence (cannot be decoded)", "Replace them")
        self.target.report_skipped(unreadable)
        names = self.encoding.columns.inputs
        lines, logged = [], []
        for row, output, own in zip(rows.take(places).to_pylist(), outputs, references, strict=True):
            given = {name: row[name] for name in names} if len(names) > 1 else row[names[0]]
            lines.append([row[ID], given, output.text, own, output.hit_limit])
            logged.append([row[ID], str(given), output.text, "\n".join(own), output.hit_limit])
        header = ["id", "input", "output", "references", "hit_limit"]
        return Findings(signatures(references), [OutputFile("outputs.jsonl", header, lines, logged[:_OUTPUTS_LOGGED])])

    def _decoded(self, scored: Scored, rows: pa.Table) -> tuple[np.ndarray, list[Output], list[list[str]]]:
        """Return the first row, the output and the references of each input that was decoded."""
        places = np.flatnonzero(scored.predictions.astype(bool))
        decoded = self.target.with_references(rows.take(places)) if self.causal else rows.take(places)
        first, references = group_references(decoded, self.encoding.columns)
        return places[first], scored.predictions[places[first]].tolist(), references


class Chat(Seq2Seq):
    """The last answer of each held-out conversation is decoded, from the turns before it."""

    kind = "chat"


def _answer_losses(output: Tensor | StepLosses, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return each item's summed loss, and the number of tokens in that sum."""
    target = batch.target
    assert isinstance(target, Padded)
    if isinstance(output, StepLosses):
        losses = output.values
    else:
        steps = Counted(target.mask)
        losses = steps.spread(functional.cross_entropy(steps.of(output), steps.of(target.values), reduction="none"))
    return sum_by_item(losses, batch), sum_by_item(torch.ones_like(losses), batch)
