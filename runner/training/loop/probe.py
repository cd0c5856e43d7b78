"""Try the largest batches before the first step, so that a run that will not fit fails in its first seconds."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytorch_lightning as lightning
import torch

from runner.data.batch import Batch
from runner.data.epoch import Window
from runner.data.padding import BatchPlan, Padding
from runner.data.padding.collate import collate
from runner.data.padding.steps import plan_steps
from runner.data.refresh import Stage
from runner.data.seeds import Purpose, generator
from runner.models.base import on_trial
from runner.training.experiment import Prepared
from runner.training.loop.datamodule import DataModule
from runner.training.loop.module import Module


@dataclass
class _Trial:
    batch: Batch
    stage: Stage | None  # None in evaluation


def probe(trainer: lightning.Trainer, module: Module, data: DataModule, window: Window) -> None:
    """Try the largest batches, and leave the model as it was. Random generators do not matter: each step seeds them."""
    device = trainer.strategy.root_device
    model = module.to(device).model
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Room for the optimizer's state, which the first step makes, and for DDP's copy of the gradients.
    is_ddp = isinstance(trainer.strategy, lightning.strategies.DDPStrategy)
    copies = 1 + ("betas" in module.prepared.experiment.optim.build(model).defaults) + is_ddp
    reserved = [torch.empty_like(parameter) for parameter in trainable for _ in range(copies)]
    # Lightning clears a step's gradients only after the next forward pass, and keeps them while it accumulates.
    for parameter in trainable:
        parameter.grad = torch.zeros_like(parameter)
    with on_trial(model):
        for trial in _trials(module.prepared, window):
            batch = data.to_device(trial.batch.tensors(), device, trial.stage)
            if trial.stage is None:
                model.eval()
                with torch.no_grad():
                    module.score(batch)
                continue
            terms, _ = module.summed_losses(batch)
            if trainer.accumulate_grad_batches == 1:
                model.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
    del reserved
    model.zero_grad()


def _trials(prepared: Prepared, window: Window) -> Iterator[_Trial]:
    """Give the window's items under the padding of each stage still to come, and then the held-out rows."""
    tried: list[Padding] = []
    for stage in prepared.pipeline.refresh.stages:
        if stage.epoch < window.stage.epoch or stage.padding in tried:
            continue
        tried.append(stage.padding)
        items, steps = window.items, window.steps
        if stage.padding != window.stage.padding:
            items = prepared.encoding.apply_limits(window.encoded, stage.padding)
            steps = plan_steps(stage.padding, items.lengths, 1, generator(0, Purpose.PLAN))
        for plan in _largest([plan for step in steps for plan in step]):
            yield _Trial(collate(items, plan, stage.padding), stage)
    for held_out in (prepared.plain_val, prepared.test):
        for plan in _largest(held_out.plans):
            yield _Trial(collate(held_out.items, plan, held_out.padding), None)


def _largest(plans: list[BatchPlan]) -> list[BatchPlan]:
    """Pick the largest by positions, and by what attention costs, which grows with the square of the width."""
    if not plans:
        return []
    most = max(plans, key=lambda plan: (plan.positions, plan.height))
    widest = max(plans, key=lambda plan: (plan.height * int((plan.widths**2).sum()), plan.height))
    return [most] if widest is most else [most, widest]
