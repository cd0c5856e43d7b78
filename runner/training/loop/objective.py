"""Calls a user's objective on a batch, and turns what it returns into a sum for each item and term."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from runner.data.batch import Batch, Padded
from runner.errors import UsageError, require
from runner.models.base import StepLosses
from runner.models.precision import FLOAT32, autocast
from runner.tasks.base import Task, sum_by_item
from runner.tasks.running import ForwardPass
from runner.training.objectives import Objective

_TAKEN_NAMES = ("extra_loss", "lr", "grad_norm", "tokens")  # the run logs these under train/ itself


@dataclass
class ObjectiveCall:
    """One batch's. Each member of an ensemble learns from the objective of its own logits, as it does from the task's
    loss. So the function is called again for each, with the same random draws and without running the model again.
    """

    objective: Objective
    task: Task
    batch: Batch
    run: Callable[[Batch], ForwardPass]
    reseed: Callable[[int], None]  # given the number of forward passes so far
    offered: Mapping[str, Any]
    passes: list[ForwardPass] = field(default_factory=list)
    counts: Tensor | None = None  # [items]: of the terms in the task's loss

    def terms(self) -> dict[str, Tensor]:
        """Return each term as float32 [items], to be divided by `counts` as the task's loss is."""
        terms = self._call(lambda done: done.logits)
        members = max(len(done.members) for done in self.passes)

        def learn_from(pick: Callable[[ForwardPass], Any], divisor: int) -> None:
            for name, own in self._call(lambda done: pick(done) if done.members else done.logits).items():
                own = own / divisor
                terms[name] = terms.get(name, 0) + (own - own.detach())

        for number in range(members):
            learn_from(lambda done, number=number: done.members[number], members)  # type: ignore[misc]
        if members and "model" in self.objective.asks:  # what it took from the weights themselves has counted twice
            learn_from(lambda done: done.logits.detach(), -1)
        require(
            not torch.is_grad_enabled() or any(term.requires_grad for term in terms.values()),
            f"The objective {self.objective.name} gave no term that has a gradient. Do not detach them all.",
        )
        return terms

    @property
    def lacks_logits(self) -> bool:
        """Whether a language model gave the loss of each step in their place."""
        return any(isinstance(done.logits, StepLosses) for done in self.passes)

    def _call(self, pick: Callable[[ForwardPass], Any]) -> dict[str, Tensor]:
        numbers, scored_targets = itertools.count(), {}

        def forward(batch: Batch) -> Any:
            if (number := next(numbers)) == len(self.passes):
                self.passes.append(self.run(batch))
            self.reseed(number + 1)
            logits = pick(self.passes[number])
            scored_targets[id(logits)] = batch.target
            return logits

        def task_loss(logits: Any, batch: Batch) -> Tensor:
            if isinstance(logits, StepLosses) and scored_targets[id(logits)] is not batch.target:
                raise TypeError("The loss of another target takes logits.")
            sums, counts = self.task.training_losses(logits, batch)
            if self.counts is None and len(counts) == len(self.batch.rows):
                self.counts = counts
            # In float64, dividing by the count and multiplying by it again changes no bit. Apple's GPUs have none.
            return (sums if sums.is_mps else sums.double()) / counts.clamp(min=1)

        self.reseed(0)
        batch = self.batch.map(torch.clone)  # each call starts from the same one, whatever the last did to it
        known = {"forward": forward, "task_loss": task_loss, "batch": batch, "task": self.task, **self.offered}
        with autocast(batch.rows.device, FLOAT32):
            given = self.objective.function(**{name: known[name] for name in self.objective.asks})
            require(self.passes, f"The objective {self.objective.name} has to call forward(batch).")
            if self.counts is None:
                self.counts = self.task.training_losses(self.passes[0].logits, self.passes[0].batch)[1]
        named = given if isinstance(given, Mapping) else {"loss": given}
        for name in named:
            require(
                name not in _TAKEN_NAMES and (name != "loss" or len(named) == 1),
                f"The objective {self.objective.name} names a term '{name}', but train/{name} is taken. Rename it.",
            )
        terms = {name: self._by_item(name, term).float() for name, term in named.items()}
        require(
            self.batch.row_weights is None or any(term.dim() for term in named.values()),
            f"data.row_weight cannot apply: the objective {self.objective.name} gives one number for the batch. Give "
            "one for each item, as a loss with reduction='none' does.",
        )
        return terms

    def _by_item(self, name: str, term: Any) -> Tensor:
        target, counts = self.batch.target, self.counts
        assert counts is not None
        shapes = {"each item": [len(self.batch.rows)], "the batch": []}
        if isinstance(target, Padded):
            shapes["each step of the target"] = list(target.mask.shape)
        if not isinstance(term, Tensor) or list(term.shape) not in shapes.values():
            got = f"the shape {list(term.shape)}" if isinstance(term, Tensor) else f"the type {type(term).__name__}"
            raise UsageError(
                f"The term '{name}' of the objective {self.objective.name} has {got}. Give a tensor with one value "
                f"for {', or for '.join(f'{what} (shape {shape})' for what, shape in shapes.items())}."
            )
        return sum_by_item(term, self.batch) * (counts > 0) if term.dim() == 2 else term * counts
