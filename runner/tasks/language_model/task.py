"""Next-token prediction. Padding is told by position and never by id, so a real end token always counts."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch, Padded
from runner.data.cache import Cache
from runner.data.corpus import Corpus
from runner.data.fields.target import IGNORED
from runner.data.fields.text import tokenize
from runner.data.held_out import HeldOut
from runner.data.padding import Padding
from runner.data.seeds import Purpose, integer_seed
from runner.errors import require
from runner.models.base import Model, StepLosses
from runner.models.search import Search
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import BaselineScorer, Findings, Metrics, OutputFile, Scored, Task, checked, sum_by_item
from runner.tasks.baselines import counted_steps, log_shares_of_steps
from runner.tasks.settings import Generation
from runner.tasks.writing import Output, continue_prompts

_SAMPLES_AT_ONCE, _SAMPLES_LOGGED, _LONGEST_SAMPLE = 250, 100, 256
_GIVEN_LOGITS = ("shaped", "losses", "training_losses", "skipped_rows", "predict", "score")


class TokenPrediction(Task):
    """Predicts a token of the vocabulary at each step that the target counts."""

    directions = {"perplexity": "min"}
    per_step = True

    @property
    def model_may_score(self) -> bool:
        return True

    @property
    def num_outputs(self) -> int:
        return self.encoding.tokenizer.size

    @property
    def needs_logits(self) -> bool:
        """Only a subclass with a method of its own may read them."""
        return not self.is_built_in(*_GIVEN_LOGITS)

    def shaped(self, logits: Any, batch: Batch) -> Tensor | StepLosses:
        return checked_output(logits, batch, self.num_outputs)

    def losses(self, logits: Tensor | StepLosses, batch: Batch) -> tuple[Tensor, Tensor]:
        target = batch.target
        assert isinstance(target, Padded)
        if isinstance(logits, StepLosses):
            losses = logits.values
        else:
            wanted = target.values.masked_fill(~target.mask, IGNORED)
            losses = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none").view_as(wanted)
        return sum_by_item(losses, batch), sum_by_item(target.mask.long(), batch)

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        return np.zeros((len(batch.rows), 0))

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        return {"perplexity": perplexity(scored)}

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        return super().metrics(scored, rows) | {"tokens": int(scored.counts.sum())}

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        sums = zip(scored.losses.tolist(), scored.counts.tolist(), strict=True)
        return ["loss", "tokens"], [[loss / count if count else None, int(count)] for loss, count in sums]

    def baselines(self, corpus: Corpus) -> dict[str, BaselineScorer | str]:
        return {"constant": self._unigrams} if self.is_built_in("losses") else {}

    def _unigrams(self, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache) -> dict[str, Metrics]:
        """Look the losses up, since logits over the whole vocabulary would cost as much as the model's last layer."""
        log_shares = log_shares_of_steps(self, corpus, splits)
        losses = {name: float(-log_shares[counted_steps(split)].mean()) for name, split in splits.items()}
        return {name: {"loss": loss, "perplexity": math.exp(loss)} for name, loss in losses.items()}


class LanguageModel(TokenPrediction):
    kind = "language_model"
    causal = True

    def after_training(self, model: Model, padding: Padding, corpus: Corpus, seed: int) -> Findings:
        settings, seed = self.settings.samples, integer_seed(seed, Purpose.SAMPLING)
        if not settings.count:
            return Findings()
        samples = self.sample(model, padding, settings.count, settings.temperature, settings.max_length, seed)
        lines = [[sample] for sample in samples]
        scores = {f"samples/{key}": value for key, value in corpus.judge_samples(samples).items()}
        return Findings(scores, [OutputFile("samples.csv", ["sample"], lines, lines[:_SAMPLES_LOGGED])])

    def search(self) -> Search:
        return Search(Generation.max_length, [self.encoding.tokenizer.end_id])

    def write(self, model: Model, rows: pa.Table, padding: Padding, settings: Search) -> dict[int, Output]:
        """Continue each text from the start token, as in training. An output does not repeat its prompt."""
        tokenizer = self.encoding.tokenizer
        tokens = tokenize(tokenizer, rows[self.target.text], ([tokenizer.start_id], []), None)
        prompts = [ids.tolist() for ids in np.split(tokens.values, tokens.starts[1:])]
        return continue_prompts(model, prompts, padding, settings, tokenizer.decode)

    @torch.no_grad()
    def sample(
        self, model: Model, padding: Padding, count: int, temperature: float, max_length: int | None, seed: int
    ) -> list[str]:
        """Draw texts from the start token to the end token, of at most padding.max_length tokens."""
        require(count >= 1 and temperature > 0, "The number of samples and the temperature must be above 0.")
        length = min(max_length or _LONGEST_SAMPLE, int(padding.limits[0]))
        model.eval()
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


def perplexity(scored: Scored) -> RowMetric:
    return RowMetric.of("exp_of_ratio", scored.losses, scored.counts)


def checked_output(output: Any, batch: Batch, vocabulary: int) -> Tensor | StepLosses:
    if isinstance(output, StepLosses):
        return output
    (field,) = batch.fields.values()
    if isinstance(output, Tensor) and output.dim() == 3:  # pretrained models often round their vocabulary up
        vocabulary = max(vocabulary, output.shape[-1])
    return checked(output, (*field.mask.shape, vocabulary), "rows, steps, vocabulary")
