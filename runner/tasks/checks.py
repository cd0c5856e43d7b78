"""Before training: does the model fit the batch, and keep the promises that the task and the padding rest on?"""

from dataclasses import replace

import torch

from runner.data.batch import Batch
from runner.errors import require
from runner.models.base import Model, unpadded
from runner.models.whole import WholeModel
from runner.tasks.base import Scored, Task

_TOLERANCE = 1e-3


@torch.no_grad()
def check_model(model: Model, task: Task, batch: Batch, packed: bool) -> Scored:
    """Gives the untrained model's scores for the batch."""
    if isinstance(model, WholeModel):
        model.check_inputs(batch)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    scored = task.score(model(batch), batch)
    if task.causal:
        _check_what_steps_see(model, task, packed, any(each.segments is not None for each in batch.fields.values()))
    for module, training in modes.items():
        module.training = training
    return scored


def _check_what_steps_see(model: Model, task: Task, packed: bool, with_segments: bool) -> None:
    (field,) = task.encoding.sequences
    first, second = task.num_outputs - 1, task.num_outputs // 2

    def logits(tokens: list[int], pieces: list[int] | None) -> torch.Tensor:
        batch = unpadded(field, torch.tensor([tokens]))
        if pieces:
            positions = [pieces[:place].count(piece) for place, piece in enumerate(pieces)]
            batch.fields[field] = replace(
                batch.fields[field], positions=torch.tensor([positions]), segments=torch.tensor([pieces])
            )
        return model(batch)[0]

    def same(one: torch.Tensor, other: torch.Tensor) -> bool:
        return torch.allclose(one, other, atol=_TOLERANCE * float(one.std()), rtol=_TOLERANCE / 10)

    whole = [0, 0] if with_segments else None
    require(
        same(logits([first, first], whole)[0], logits([first, second], whole)[0]),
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
