"""A tag for each word. Entities are scored as conlleval scores them: by exact span and type, over the whole split."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.batch import Batch
from runner.data.cache import Cache
from runner.data.corpus import Corpus
from runner.data.encoding import Encoding
from runner.data.fields.target import IGNORED
from runner.data.fields.words import WORD_STARTS
from runner.data.held_out import HeldOut
from runner.runs.directions import Direction
from runner.runs.row_metrics import RowMetric
from runner.tasks.base import BaselineScorer, Findings, Metrics, Scored, Task, checked
from runner.tasks.baselines import log_shares_of_steps
from runner.tasks.class_counts import ClassCounts
from runner.tasks.label_noise import Choices
from runner.tasks.tagging.spans import Decoder, find_entities, tagged_answer

Sentences = Sequence[Sequence[str]]  # the tags of each sentence


def count_entities(truth: Sentences, predicted: Sentences) -> ClassCounts:
    counts = ClassCounts(Counter(), Counter(), Counter())
    for true_tags, tags in zip(truth, predicted, strict=True):
        true_entities, entities = set(find_entities(true_tags)), set(find_entities(tags))
        counts.present.update(entity.type for entity in true_entities)
        counts.predicted.update(entity.type for entity in entities)
        counts.right.update(entity.type for entity in true_entities & entities)
    return counts


def entity_metrics(truth: Sentences, predicted: Sentences) -> dict[str, RowMetric]:
    """Return F1, precision and recall over all entities."""
    counts = (count_entities([true_tags], [tags]) for true_tags, tags in zip(truth, predicted, strict=True))
    totals = [[own.present.total(), own.predicted.total(), own.right.total()] for own in counts]
    gold, found, right = np.array(totals, dtype=np.int64).reshape(-1, 3).T
    return {
        "f1": RowMetric.of("ratio", 2 * right, gold + found),
        "precision": RowMetric.of("ratio_or_zero", right, found, gold),
        "recall": RowMetric.of("ratio_or_zero", right, gold, found),
    }


class Tagging(Task):
    kind = "tagging"
    directions = {"f1": "max", "precision": "max", "recall": "max", "accuracy": "max"}
    monitor = "f1"
    per_step = True
    takes_class_loss = True

    def __init__(self, encoding: Encoding) -> None:
        super().__init__(encoding)
        self.spans: bool = self.target.marks_spans
        self.decode = Decoder(self.target.labels, self.target.rules) if self.target.rules else None
        if not self.spans and self.monitor == "f1":
            self.monitor = "accuracy"

    @property
    def all_directions(self) -> dict[str, Direction]:
        absent = () if self.spans else ("f1", "precision", "recall")
        return {name: direction for name, direction in super().all_directions.items() if name not in absent}

    def shaped(self, logits: Any, batch: Batch) -> Tensor:
        return checked(logits, (*batch.fields[self.target.text].mask.shape, self.num_outputs), "rows, steps, tags")

    def losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.target is not None
        tags = batch.target.values.masked_fill(~batch.target_mask, IGNORED)
        losses = functional.cross_entropy(logits.flatten(0, 1), tags.flatten(), reduction="none")
        return losses.view_as(tags).sum(1), batch.target_mask.sum(1)

    def training_losses(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.class_loss.is_plain:
            return self.losses(logits, batch)
        assert batch.target is not None
        counted = batch.target_mask
        losses = self.class_loss.of_classes(logits, batch.target.values.masked_fill(~counted, 0))
        return losses.masked_fill(~counted, 0).sum(1), counted.sum(1)

    def predict(self, logits: Tensor, batch: Batch) -> np.ndarray:
        """Give each word's log probabilities. The tags are chosen once a split sentence is whole again."""
        best = logits.log_softmax(-1).cpu().numpy()
        word_starts = batch.fields[self.target.text].extras[WORD_STARTS].cpu().numpy()
        predictions = np.empty(len(best), dtype=object)
        for item, (tags, starts) in enumerate(zip(best, word_starts, strict=True)):
            predictions[item] = tags[starts]
        return predictions

    def traced_predict(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits.log_softmax(-1)

    def export_settings(self) -> dict[str, Any]:
        return {"tagging": {"labels": self.target.labels, "rules": self.target.rules}}

    def join(self, parts: Sequence[Scored]) -> Scored:
        return Scored.joined(parts, merge=self._merge)

    def _merge(self, pieces: np.ndarray) -> np.ndarray:
        words = np.concatenate(list(pieces))
        tags = self.decode(words) if self.decode else words.argmax(1)
        probabilities = np.exp(words[np.arange(len(tags)), tags])
        return np.rec.fromarrays([tags, probabilities], dtype=[("tag", np.int64), ("probability", np.float32)])

    def tags(self, scored: Scored) -> list[list[str]]:
        labels = self.target.labels
        return [[labels[number] for number in words.tag.tolist()] for words in scored.predictions]

    def row_metrics(self, scored: Scored, rows: pa.Table) -> dict[str, RowMetric]:
        truth, predicted = self.target.truth(rows), self.tags(scored)
        words = np.array([len(tags) for tags in truth])
        accuracy = RowMetric.of("ratio", words - _mistakes(truth, self.target.in_own_scheme(predicted)), words)
        return (entity_metrics(truth, predicted) if self.spans else {}) | {"accuracy": accuracy}

    def metrics(self, scored: Scored, rows: pa.Table) -> Metrics:
        """Add the number of words, and the F1 of each type of entity as classes.csv has it."""
        truth = self.target.truth(rows)
        metrics = super().metrics(scored, rows) | {"words": sum(map(len, truth))}
        if not self.spans:
            return metrics
        counts = count_entities(truth, self.tags(scored))
        types = {*counts.present, *counts.predicted, *(tag[2:] for tag in self.target.labels)} - {""}
        return metrics | {f"f1/{kind}": counts.f1(kind) for kind in sorted(types)}

    def row_answers(self, scored: Scored, rows: pa.Table) -> tuple[list[Any], list[Any]]:
        return [" ".join(tags) for tags in self.target.truth(rows)], [" ".join(tags) for tags in self.tags(scored)]

    def class_counts(self, scored: Scored, rows: pa.Table) -> ClassCounts:
        """Count entities by type where the tags mark spans. Confusions are always between the tags of words."""
        truth, predicted = self.target.truth(rows), self.tags(scored)
        of_words = ClassCounts.of(chain.from_iterable(truth), chain.from_iterable(predicted))
        return replace(count_entities(truth, predicted), confusions=of_words.confusions) if self.spans else of_words

    def after_test(self, scored: Scored, rows: pa.Table) -> Findings:
        return Findings(files=self.class_counts(scored, rows).files())

    def label_choices(self, rows: pa.Table) -> Choices:
        """Each word is an item, known by its own form and its neighbours'."""
        from sklearn.feature_extraction import FeatureHasher  # scikit-learn takes a second to import

        truth = self.target.truth(rows)
        labels, tags = np.unique(np.array(list(chain.from_iterable(truth)), dtype=object), return_inverse=True)
        lengths = [len(own) for own in truth]
        words = chain.from_iterable(map(_word_features, rows[self.target.text].to_pylist()))
        features = FeatureHasher(2**17, input_type="string", alternate_sign=False).transform(words)

        def spell(answers: np.ndarray) -> list[str]:
            return [" ".join(own) for own in np.split(labels[answers[:, 0]], np.cumsum(lengths)[:-1])]

        return Choices(features, np.repeat(np.arange(len(rows)), lengths), tags[:, None], len(labels), spell)

    def baselines(self, corpus: Corpus) -> dict[str, BaselineScorer | str]:
        return {"constant": self._commonest_tag}

    def _commonest_tag(self, corpus: Corpus, splits: Mapping[str, HeldOut], cache: Cache) -> dict[str, Metrics]:
        logits, scores = torch.tensor(log_shares_of_steps(self, corpus, splits)).float(), {}
        for name, split in splits.items():
            batches = (batch.tensors() for batch in split.batches())
            scored = self.join([self.score(logits.expand(*batch.target_mask.shape, -1), batch) for batch in batches])
            scores[name] = self.report(scored, split.table.take(scored.rows))
        return scores

    def badness(self, scored: Scored, rows: pa.Table) -> np.ndarray:
        return _mistakes(self.target.truth(rows), self.tags(scored))

    def table(self, scored: Scored) -> tuple[list[str], list[list[Any]]]:
        return ["prediction"], [[" ".join(tags)] for tags in self.tags(scored)]

    def answer_table(self, scored: Scored, rows: pa.Table) -> tuple[list[str], list[list[Any]]]:
        """Give each row's words, tags and character offsets, and its entities if the tags mark spans."""
        sentences = zip(rows[self.target.text].to_pylist(), self.tags(scored), scored.predictions, strict=True)
        answers = [tagged_answer(cell, tags, chosen.probability, self.spans) for cell, tags, chosen in sentences]
        return ["words", "tags", "offsets", *(["entities"] if self.spans else [])], answers


def _word_features(words: Sequence[str]) -> Iterator[list[str]]:
    lowered = ["", "", *(word.lower() for word in words), "", ""]
    shapes = ["", *(f"{word.istitle()}{word.isupper()}{word.isalpha()}{word.isdigit()}" for word in words), ""]
    for place in range(len(words)):
        near = lowered[place : place + 5]
        forms = [*near, *shapes[place : place + 3], near[2][:3], near[2][-2:], near[2][-3:], near[1:3], near[2:4]]
        yield [f"{number} {form}" for number, form in enumerate(forms)]


def _mistakes(truth: Sentences, predicted: Sentences) -> np.ndarray:
    """Count the words of each sentence that got a wrong tag."""
    pairs = zip(truth, predicted, strict=True)
    return np.array([sum(one != other for one, other in zip(*pair, strict=True)) for pair in pairs], dtype=np.int64)
