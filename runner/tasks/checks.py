"""Before training: does the model fit the batch, and keep the promises that the task and the padding rest on?"""

from collections.abc import Callable
from dataclasses import replace

import torch

from runner.data.batch import Batch
from runner.data.encoding import Encoding
from runner.errors import UsageError, require
from runner.models.base import Model, unpadded
from runner.tasks.base import Scored, Task
from runner.tasks.classification.target import FlagsField, LabelField
from runner.tasks.running import evaluating, run_model

_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 0.1


def check_model(model: Model, task: Task, batch: Batch, packed: bool) -> Scored:
    """Check the model against the batch, and return its untrained scores for it."""
    model.check_inputs(batch)
    with evaluating(model):
        scored = run_model(model, task, batch).score()
        if task.causal or packed:
            with_segments = any(field.segments is not None for field in batch.fields.values())
            _check_what_steps_see(model, task, packed, with_segments)
    return scored


def check_class_weights(model: Model, make_task: Callable[[Encoding], Task], encoding: Encoding, batch: Batch) -> None:
    """Refuse data.class_weights if the task's training loss is the same under other weights."""
    refusal = UsageError(
        "data.class_weights cannot apply: the training loss of data.task does not use them. Remove the key, or have "
        "the task's `training_losses` multiply by `self.target.class_weights`."
    )
    if not isinstance(target := encoding.target, LabelField):
        raise refusal
    if isinstance(target, FlagsField):  # a label's weight acts on its positive rows, and these few may have none
        batch = replace(batch, target=torch.ones_like(torch.as_tensor(batch.target)))
    with evaluating(model):
        result = run_model(model, make_task(encoding), batch)

    def losses(weights: list[float]) -> torch.Tensor:
        task = make_task(replace(encoding, target=replace(target, class_weights=weights)))
        return task.training_losses(torch.zeros_like(result.logits), result.batch)[0]

    count = len(target.labels)
    if torch.equal(losses([1.0] * count), losses([2.0 + place for place in range(count)])):
        raise refusal


def _check_what_steps_see(model: Model, task: Task, packed: bool, with_segments: bool) -> None:
    (field,) = task.encoding.sequences
    # A GPU picks its kernels by shape, and with 16-bit weights they round far apart.
    is_coarse = any(weight.itemsize < 4 and not weight.is_cpu for weight in model.parameters())
    tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
    first, second = task.num_outputs - 1, task.num_outputs // 2

    def logits(tokens: list[int], pieces: list[int] | None) -> torch.Tensor:
        batch = unpadded(field, torch.tensor([tokens]))
        if pieces:
            positions = [pieces[:place].count(piece) for place, piece in enumerate(pieces)]
            batch.fields[field] = replace(
                batch.fields[field], positions=torch.tensor([positions]), segments=torch.tensor([pieces])
            )
        steps: torch.Tensor = run_model(model, task, batch).logits[0]
        return steps

    def same(one: torch.Tensor, other: torch.Tensor) -> bool:
        return torch.allclose(one, other, atol=tolerance * float(one.std()), rtol=tolerance / 10)

    whole = [0, 0] if with_segments else None
    require(
        not task.causal or same(logits([first, first], whole)[0], logits([first, second], whole)[0]),
        "The model's output at one step changes with later tokens, so as a language model it would see its targets. "
        "Use a causal model.",
    )
    if packed:
        alone = logits([first, second], [0, 0])
        require(
            same(logits([second, first, second], [0, 1, 1])[1:], alone),
            "The model cannot take packed rows: a piece's output changes with the piece before it. It has to restart "
            "at `position_ids` and attend within `segment_ids`. Use padding=bucketed.",
        )
