"""Next-token prediction. Padding is told by position and never by id, so a real end token always counts."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.data.fields.target import IGNORED
from runner.data.fields.text import tokenize
from runner.data.padding import Padding
from runner.models.base import Model, StepLosses
from runner.models.search import Search
from runner.runs.row_metrics import RowMetric
from runner.tasks.answer_loss import checked_output, token_metrics
from runner.tasks.answers.settings import Generation
from runner.tasks.answers.writing import Output, continue_prompts
from runner.tasks.base import Metrics, Scored, Task

_SAMPLES_AT_ONCE = 250
_GIVEN_LOGITS = ("shaped", "losses", "training_losses", "skipped_rows", "predict", "score")


class LanguageModel(Task):
    kind = "language_model"
    directions = {"perplexity": "min"}
    per_step = True
    causal = True

    @property
    def num_outputs(self) -> int:
        return self.encoding.tokenizer.size

    def run_model(self, model: Any, batch: Batch) -> Any:
        """Spare the logits of the whole batch, unless a subclass has a method of its own that may read them."""
        is_plain = all(getattr(type(self), name) is getattr(LanguageModel, name) for name in _GIVEN_LOGITS)
        return model(batch, as_losses=True) if is_plain and model.gives_losses else model(batch)

    def shaped(self, logits: Any, batch: Batch) -> Tensor | StepLosses:
        return checked_output(logits, batch, self.num_outputs)

    def losses(self, logits: Tensor | StepLosses, batch: Batch) -> tuple[Tensor, Tensor]:
        target = batch.target
        assert isinstance(target, Padded)
        wanted = target.values.masked_fill(~target.mask, IGNORED)
        if isinstance(logits, StepLosses):
            losses = logits.values.flatten()
        else:
            losses = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
        if target.segments is None:
            return losses.view_as(wanted).sum(1), target.mask.sum(1)
        items, zeros = target.segments.flatten().clamp(min=0), losses.new_zeros(len(batch.rows))
        return zeros.index_add(0, items, losses), zeros.index_add(0, items, target.mask.flatten().float())

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch.rows), 0))

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        return token_metrics(scored)

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        perplexity = RowMetric.of("exp_of_ratio", scored.losses, scored.counts)
        return super().row_metrics(scored, rows) | {"perplexity": perplexity}

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        means = (scored.losses / scored.counts).tolist()
        return ["loss", "tokens"], [[loss, int(count)] for loss, count in zip(means, scored.counts, strict=True)]

    def search(self) -> Search:
        return Search(Generation.max_length, [self.encoding.tokenizer.end_id])

    def write(self, model: Model, rows: pa.Table, padding: Padding, settings: Search) -> dict[int, Output]:
        """Continue each text from the start token, as in training. An output does not repeat its prompt."""
        tokenizer = self.encoding.tokenizer
        tokens = tokenize(tokenizer, rows[self.target.text], ([tokenizer.start_id], []), None)
        prompts = [ids.tolist() for ids in np.split(tokens.values, tokens.starts[1:])]
        return continue_prompts(model, prompts, padding, settings, tokenizer.decode)

    @torch.no_grad()
    def sample(self, model: Model, count: int, length: int, temperature: float, seed: int) -> list[str]:
        """Draw texts from the start token to the end token, or to `length` tokens."""
        tokenizer, device = self.encoding.tokenizer, next(model.parameters()).device
        generator, texts = torch.Generator(device).manual_seed(seed), []
        unwritable = [token for token in (tokenizer.pad_id, tokenizer.start_id) if token != tokenizer.end_id]
        for start in range(0, count, _SAMPLES_AT_ONCE):
            tokens = torch.full((min(_SAMPLES_AT_ONCE, count - start), 1), tokenizer.start_id, device=device)
            memory = None
            while tokens.shape[1] <= length and not (tokens[:, 1:] == tokenizer.end_id).any(1).all():
                logits, memory = model.next_logits(next(iter(self.encoding.sequences)), tokens, memory)
                logits = logits[:, : tokenizer.size].float() / temperature
                logits[:, unwritable] = -torch.inf
                tokens = torch.cat([tokens, torch.multinomial(logits.softmax(-1), 1, generator=generator)], dim=1)
            for ids in tokens[:, 1:].tolist():
                texts.append(tokenizer.decode(ids[: ids.index(tokenizer.end_id)] if tokenizer.end_id in ids else ids))
        return texts
