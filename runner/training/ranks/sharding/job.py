"""A run whose model is sharded from before the first step until model/ is written."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh

from runner.console import notice
from runner.data.held_out import HeldOut
from runner.errors import require
from runner.models.base import Model
from runner.models.cudnn import keep_rnns_out_of_float16
from runner.runs.folder import RunFolder
from runner.training.experiment import Prepared
from runner.training.job import Job
from runner.training.loop.callback import RunCallback
from runner.training.loop.checkpoints import Checkpoint
from runner.training.loop.module import Module
from runner.training.loop.signals import StopRequest
from runner.training.ranks.group import Ranks
from runner.training.ranks.sharding import checks
from runner.training.ranks.sharding.blocks import find_blocks
from runner.training.ranks.sharding.model import ShardedModel
from runner.training.ranks.sharding.module import ShardedModule
from runner.training.ranks.sharding.strategy import ShardedStrategy, load_shards, settle_interrupted_save


class ShardedJob(Job):
    def __init__(self, prepared: Prepared, ranks: Ranks, callbacks: Sequence[Any] = ()) -> None:
        checks.check_launch(ranks.count)
        super().__init__(prepared, ranks, callbacks)
        checks.check_callbacks(self.callbacks)
        row = HeldOut.of(prepared.corpus.train.slice(0, 1), prepared.encoding, prepared.eval_padding)
        blocks = find_blocks(self.model, next(row.batches()).tensors())
        checks.check_model(self.model, blocks)
        mesh, optim = init_device_mesh(self.device, (ranks.count,)), self.experiment.optim
        optimizer = optim.build(self.model)
        if optimizer.defaults.get("fused") and not isinstance(optimizer, torch.optim.Adam):
            optim.arguments = {"fused": False} | optim.arguments  # of the fused kernels, only Adam's take shards
        checks.check_optimizer(optim, mesh)
        total, in_blocks = _size([self.model]), _size(blocks)
        notice(
            f"The weights are sharded over {ranks.count} ranks. {in_blocks / total:.0%} of them are gathered block by "
            f"block, in {len(blocks)} block(s), and the rest for a whole pass."
        )
        keep_rnns_out_of_float16(self.model, self.device, self.precision)  # now, so that the gathered copies have it
        self.sharded = ShardedModel(self.model, blocks, mesh, ranks)
        self.strategy = ShardedStrategy(ranks)

    def run(self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest) -> None:
        if self.ranks.first:
            for path in folder.checkpoints:
                settle_interrupted_save(path)
        self.ranks.wait_for_all()
        require(
            all(self.ranks.gather(folder.exists())),
            f"Under trainer.strategy=fsdp every rank writes its own shards, and not all can see {folder.path}. Put "
            f"hydra.run.dir on a file system that the nodes share, {checks.OR_DDP}",
        )
        with warnings.catch_warnings():
            # No task changes the logits in place, and an RNN's weights are kept apart on purpose.
            warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(self.model).__name__}\) returned a view")
            warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
            super().run(folder, config, stop)

    def _make_module(self) -> Module:
        module = ShardedModule(self.model, self.task, self.prepared, self.state, self.ranks)
        module.sharded = self.sharded
        return module

    def _train(self, trainer: Any, callback: RunCallback, resume_from: Path | None) -> None:
        super()._train(trainer, callback, resume_from)
        self.results |= trainer.lightning_module.shares()

    def _load_checkpoint(self, path: Path) -> Checkpoint | None:
        return load_shards(path, self.model, self.ranks)

    def _load_best(self, path: Path) -> dict[str, Any] | None:
        checkpoint = self._load_checkpoint(path)
        return checkpoint and checkpoint["run"]["best"]

    def _whole_model(self) -> Model:
        whole = self.sharded.gather(torch.device("cpu") if self.ranks.first else None)
        return self.model if whole is None else whole


def _size(modules: Sequence[torch.nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())
