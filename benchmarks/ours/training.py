"""The product's own command under the meter, and the bare loop that does the same arithmetic and nothing else."""

import tempfile
from typing import Any

import numpy as np
import torch

from benchmarks.meter import feed, metered, peak_gigabytes
from benchmarks.ours.preparing import batches, prepare
from runner.__main__ import main
from runner.data.batch import Batch
from runner.data.seeds import Purpose, integer_seed
from runner.runs.folder import RunFolder
from runner.tasks.running import run_model
from runner.training.job import Job
from runner.training.loop.module import clip_by_norm
from runner.training.loop.state import weights_digest
from runner.training.ranks.group import Ranks


def tell_meter(batch: Batch, rng: np.random.Generator) -> Batch:
    (field,) = batch.fields.values()
    feed(field.mask)
    return batch


def train(repeat: int, overrides: list[str], steps: int | None = None) -> dict[str, Any]:
    """To the run's end, or for `steps` timed steps."""
    watched = f"refresh.batch_transforms=[{{_target_:{__name__}.tell_meter}}]"
    with tempfile.TemporaryDirectory() as folder:
        with metered(steps and 1 + steps) as meter:
            if code := main([*overrides, watched, f"seed={repeat}", f"hydra.run.dir={folder}"]):
                raise RuntimeError(f"The run ended with code {code}.")
        results = {} if steps else RunFolder(folder).results()
    scores = {"auc": results.get("val/auc"), "loss": results.get("val/loss")}
    return {**meter.sample(), **scores, "weights": results.get("weights/digest"), "gigabytes": peak_gigabytes()}


def bare_loop(repeat: int, overrides: list[str]) -> dict[str, Any]:
    """Batches, seeds and learning rates are all made beforehand. On a CPU it ends with the product's very weights."""
    with prepare([*overrides, f"seed={repeat}"]) as prepared:
        job, settings, ready = Job(prepared, Ranks()), prepared.experiment, []
        for batch in batches(prepared):
            step = batch.position.step
            rate = settings.optim.rate((step.progress_before + step.progress) / 2 / prepared.epochs)
            seed = integer_seed(settings.seed, Purpose.STEP, *batch.position.key)
            ready.append((batch.map(lambda tensor: tensor.to(job.device)), rate, seed))
    model, task = job.model.to(job.device).train(), job.task
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, settings.optim.lr, weight_decay=settings.optim.weight_decay, fused=True)
    model.suit_optimizer(optimizer.defaults)
    generator = torch.cuda.default_generators[0] if job.device == "cuda" else torch.default_generator
    with metered() as meter:
        for batch, rate, seed in ready:
            feed(next(iter(batch.fields.values())).mask)
            generator.manual_seed(seed)
            optimizer.param_groups[0]["lr"] = rate
            losses, counts = run_model(model, task, batch, job.precision).training_losses()
            optimizer.zero_grad()
            (losses.sum() / counts.sum()).backward()
            clip_by_norm(parameters, settings.trainer.gradient_clip_val or torch.inf)
            optimizer.step()
    return {**meter.sample(), "weights": weights_digest(model)}
