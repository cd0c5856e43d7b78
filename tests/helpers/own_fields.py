"""A task from outside the package, with a kind and a target field of its own: it tags each word of a text."""

from dataclasses import dataclass, replace

import numpy as np
from torch.nn import functional

import runner
from runner.data.items import steps_within
from runner.data.targets import StepTarget
from runner.tasks.base import Scored

UNKNOWN = "?"


@dataclass
class Tags(runner.TargetField):
    """The target cell has a tag for each word. `?` is left out of the loss, and a row of nothing else is dropped."""

    @classmethod
    def fit(cls, columns, fitting):
        tags = {tag for cell in fitting.corpus.train[columns[0]].to_pylist() for tag in cell.split()}
        return cls(columns, sorted(tags - {UNKNOWN}))

    def truth(self, rows):
        numbers = {tag: number for number, tag in enumerate(self.labels)}
        return [np.array([numbers.get(tag, -1) for tag in cell.split()]) for cell in rows[self.columns[0]].to_pylist()]

    def encode(self, rows, precomputed, items):
        tokens = items.sequences["words"]
        tokens = type(tokens).end_to_end(tokens.flat(), tokens.lengths, tokens.pad_value, (0, 0))
        items.sequences["words"] = replace(tokens, extras={"word_numbers": steps_within(tokens.lengths)})
        if self.is_labelled(rows):
            tags = np.concatenate(self.truth(rows))
            items.target = StepTarget("words", tags.clip(0), tags >= 0)

    def apply_limits(self, items, padding, held_out):
        limit = padding.limits[0]
        counts = -(-items.lengths[:, 0] // limit)
        pieces, offsets = items.take(np.repeat(np.arange(len(items)), counts)), steps_within(counts) * limit
        whole = pieces.sequences["words"]
        lengths = np.minimum(whole.lengths - offsets, limit)
        pieces.sequences["words"] = replace(whole, starts=whole.starts + offsets, lengths=lengths)
        return pieces

    def unusable_rows(self, corpus, encode, paddings):
        return {"untagged": np.array([(tags < 0).all() for tags in self.truth(corpus.train)])}


class Tagging(runner.Task):
    kind = "word_tags"
    target_field = Tags
    directions = {"mistakes": "min", "right": "max"}
    monitor = "mistakes"
    per_step = True

    def shaped(self, logits, batch):
        return logits.float()

    def losses(self, logits, batch):
        tags = batch.target.values.masked_fill(~batch.target_mask, -100)
        return functional.cross_entropy(logits.transpose(1, 2), tags, reduction="none").sum(1), batch.target_mask.sum(1)

    def predict(self, logits, batch):
        predictions = np.empty(len(logits), dtype=object)
        for item, (tags, real) in enumerate(zip(logits.argmax(-1), batch.fields["words"].mask, strict=True)):
            predictions[item] = tags[real].numpy()
        return predictions

    def join(self, parts):
        return Scored.joined(parts, merge=np.concatenate)

    def metrics(self, scored, rows):
        truth, predicted = np.concatenate(self.target.truth(rows)), np.concatenate(scored.predictions)
        right = int((truth == predicted).sum())
        return {"mistakes": int((truth >= 0).sum()) - right, "right": right}

    def table(self, scored):
        return ["prediction"], [[" ".join(self.target.labels[tag] for tag in tags)] for tags in scored.predictions]
