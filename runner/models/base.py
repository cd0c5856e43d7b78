"""What training and prediction ask of every model: a Batch in, logits out."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.data.batch import Batch, Padded
from runner.models.search import Search, State, search


@dataclass
class StepLosses:
    """What a causal model may give in place of logits for a batch that has a target, to save time and memory."""

    values: Tensor  # float32 [B, T]: the cross-entropy of each step, and 0 where the loss does not count it


class ModelOutput(NamedTuple):
    """What a model gives in training, if it has more to learn from than its logits."""

    logits: Any
    members: tuple[Any, ...] = ()  # the logits of each member of an ensemble
    extra_loss: Tensor | None = None  # one number, as a mean for the batch


class Model(nn.Module):
    facts: dict[str, float] = {}  # for results.json
    lr_scales: dict[str, float] = {}  # multiples of optim.lr by a pattern of optim.groups, which overrides them
    default_lr = 5e-5  # what optim.lr=auto means

    @property
    def prepares(self) -> bool:
        """Whether `prepare` has work to do."""
        return False

    def prepare(self, field: Padded) -> Padded:
        """Add what depends on the tokens alone, as `derived`. Training calls this on the host, in the background.

        The model has to work without it too, since a field that is changed afterwards loses what was derived.
        """
        return field

    def suit_optimizer(self, settings: dict[str, Any]) -> None:
        """Learn of the optimizer's default settings, before the first step."""

    def label_weights(self) -> dict[str, int]:
        """Name the weights that have a slice for each output, each with the axis along which the outputs run."""
        layers = [name for name, layer in self.named_modules() if isinstance(layer, nn.Linear)]
        return {name: 0 for last in layers[-1:] for name, _ in self.get_submodule(last).named_parameters(last)}

    def take_table_sizes(self, weights: Mapping[str, Tensor]) -> None:
        """Resize any table of n-grams to these weights, which are about to be loaded."""

    def most_positions(self, trained_width: int) -> int | None:
        """Return the most tokens that the model reads, given its padding's limit, or None for any number."""
        return None

    def check_inputs(self, batch: Batch) -> None:
        """Refuse, before training, a batch that lacks what the model reads."""

    def next_logits(self, field: str, tokens: Tensor, memory: Any) -> tuple[Tensor, Any]:
        """Return [B, vocabulary] for the token after `tokens` [B, T], and a memory that saves the next call work."""
        return self(unpadded(field, tokens))[:, -1], None

    def continue_prompts(self, prompts: list[list[int]], settings: Search) -> list[list[int]]:
        """Return the tokens that a causal model writes after each prompt. Prompts of one length go together."""
        device = next(self.parameters()).device
        written: dict[int, list[int]] = {}
        seen, memory = None, None

        def step(newest: Tensor, state: State) -> tuple[Tensor, State]:
            nonlocal seen, memory
            # A model's memory is of any shape, so it is dropped when rows have left the batch or beams have moved.
            still_holds = seen is not None and torch.equal(seen, state[0])
            seen = torch.cat([state[0], newest], dim=1)
            logits, memory = self.next_logits("text", seen, memory if still_holds else None)
            return logits, [seen]

        for length in sorted(set(map(len, prompts))):
            places = [place for place, prompt in enumerate(prompts) if len(prompt) == length]
            start = torch.tensor([prompts[place] for place in places], device=device)
            written |= dict(zip(places, search(step, start, [start[:, :0]], settings), strict=True))
        return [written[place] for place in range(len(prompts))]

    def generate(self, batch: Batch, settings: Search) -> list[list[int]]:
        """Return the tokens that an encoder-decoder writes for each row."""
        raise NotImplementedError

    def save_extras(self, folder: Path) -> None:
        """Write what, beside the weights, building this model again would otherwise have to download."""


@contextmanager
def on_trial(model: nn.Module) -> Iterator[None]:
    """Put each layer's mode and buffers, such as running means, back as they were."""
    modes = {layer: layer.training for layer in model.modules()}
    buffers = [buffer.clone() for buffer in model.buffers()]
    yield
    for layer, training in modes.items():
        layer.training = training
    with torch.no_grad():
        for buffer, before in zip(model.buffers(), buffers, strict=False):
            if buffer.shape == before.shape:  # not a cache that has grown
                buffer.copy_(before)


def unpadded(field: str, tokens: Tensor) -> Batch:
    rows = torch.arange(len(tokens), device=tokens.device)
    sequence = Padded(tokens, torch.ones_like(tokens, dtype=torch.bool))
    return Batch({field: sequence}, {}, None, rows, torch.ones_like(rows, dtype=torch.float32), masked=True)


def as_told(sequence: Padded, masked: bool) -> Padded:
    """Apply padding.mask: if it is false, the model takes every position for a real one."""
    if masked:
        return sequence
    return replace(sequence, mask=torch.ones_like(sequence.mask), side="right").with_derived(sequence.derived)


def on_the_right(sequence: Padded) -> Padded:
    """Move any padding on the left to the end of each row."""
    if sequence.side == "right":
        return sequence
    values = roll(sequence.values, -sequence.mask.sum(1, keepdim=True))
    return replace(sequence, values=values, mask=sequence.mask.flip(1), side="right")


def as_padded(values: Tensor, like: Padded) -> Tensor:
    """Undo `on_the_right`: move values [B, T, ...] to the steps at which `like` has its real ones."""
    return roll(values, like.mask.sum(1, keepdim=True)) if like.side == "left" else values


def positions_of(sequence: Padded) -> Tensor:
    """Return each real step's place in its own item, as [B, T]."""
    return (sequence.mask.cumsum(1) - 1).clamp(min=0) if sequence.positions is None else sequence.positions


def reorder(values: Tensor, steps: Tensor) -> Tensor:
    """Return values[b, steps[b, t]]. Selecting whole rows is several times faster than `gather`, both ways."""
    height, width = steps.shape
    flat = steps + torch.arange(height, device=steps.device)[:, None] * width
    return values.flatten(0, 1).index_select(0, flat.flatten()).view_as(values)


def roll(values: Tensor, shifts: Tensor) -> Tensor:
    """Move each row left by its own `shifts` [B, 1], around the end."""
    width = values.shape[1]
    return reorder(values, (torch.arange(width, device=values.device) + shifts) % width)
