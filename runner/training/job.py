"""One run, from prepared data to a finished folder: build and check the model, train or go on, test the best."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
import torch

from runner.console import notice, progress
from runner.data.padding.steps import padding_shares
from runner.data.seeds import Purpose, integer_seed
from runner.errors import UsageError, require
from runner.models.base import Model
from runner.models.precision import kernels_for
from runner.runs import directions
from runner.runs.folder import RunFolder, to_json
from runner.runs.same_run import refuse_changes
from runner.tasks.base import Task
from runner.tasks.baselines import score_baselines
from runner.tasks.predictor import Predictor
from runner.tasks.running import evaluating, run_model
from runner.training import checks, outputs
from runner.training.devices import choose_device, move_for_checks, trains_in_bf16_on_cpu
from runner.training.experiment import Prepared
from runner.training.loop.callback import RunCallback
from runner.training.loop.checkpoints import (
    Checkpoint,
    CheckpointFiles,
    load_checkpoint,
    load_latest,
    settle_interrupted_save,
)
from runner.training.loop.datamodule import DataModule
from runner.training.loop.fork import Fork
from runner.training.loop.module import Module, seed_everything
from runner.training.loop.probe import probe
from runner.training.loop.state import RunState, state_of, weights_digest
from runner.training.loop.trainer import choose_strategy, lightning_quieted, make_trainer
from runner.training.memory import explaining_lack_of_memory, gpu_peak, host_peak_mb
from runner.training.process import StopRequest, keep_freed_memory
from runner.training.ranks.group import Ranks


class Job:
    """Trains and tests one model. Making a Job writes nothing, and refuses whatever can be told before training."""

    def __init__(self, prepared: Prepared, ranks: Ranks, callbacks: Sequence[Any] = ()) -> None:
        keep_freed_memory()
        self.prepared, self.ranks, self.experiment = prepared, ranks, prepared.experiment
        self.device, self.test_precision = choose_device(self.experiment.trainer)
        self.task: Task = self.experiment.make_task(prepared.encoding)
        seed_everything(integer_seed(self.experiment.seed, Purpose.INITIAL_WEIGHTS))
        self.model: Model = self.experiment.make_model(prepared.sizes(self.task))
        in_bf16 = trains_in_bf16_on_cpu(prepared, self.device, self.model)
        self.precision = "bf16-mixed" if in_bf16 else self.test_precision  # of the training steps
        if self.experiment.optim.lr_is_auto:
            self.experiment.optim.lr = self.model.default_lr
        with explaining_lack_of_memory():
            move_for_checks(self.model, self.device)
            metrics = checks.try_first_rows(prepared, self.model, self.task)
        self.monitor = checks.check_validation(prepared, self.task, metrics)
        self.callbacks = [*self.experiment.make_callbacks(), *callbacks]
        checks.check_callbacks(self.callbacks)
        self.strategy = choose_strategy(self.experiment.make_strategy(), ranks)
        with explaining_lack_of_memory():
            self._use_frozen_model()
        self.state = RunState()
        self.pause_at: float | None = None  # the share of the run after which `run` returns, with no test or model
        self._resume_from: Path | None = None
        self._fork: Fork | None = None
        self.results: dict[str, Any] = {}

    def _use_frozen_model(self) -> None:
        """Give the task a pretrained model as it was loaded. A resumed run does so too, before it loads its weights."""
        prepared, task, is_pretrained = self.prepared, self.task, self.experiment.model_needs.pretrained is not None
        if is_pretrained and prepared.epochs:  # without an epoch, no label may reach the weights
            task.start_head(self.model, prepared.first_items, prepared.eval_padding)
        if is_pretrained and self.ranks.first:
            task.note_frozen(self.model, prepared.corpus, prepared.eval_padding)
        is_demanded = task.settings.baseline.frozen is True and self.ranks.first
        require(
            not is_demanded or "frozen" in task.baselines(prepared.corpus),
            "baseline.frozen=true cannot apply: it is for classes and quantities of a table that is not streamed, with "
            "model=pretrained. Set baseline.frozen=auto.",
        )

    def start_as(self, fork: Fork) -> None:
        """Start from another run's checkpoint. Every rank calls this."""
        fork.load(self._load_checkpoint, self.model, self.prepared, self.callbacks)
        self._fork = fork

    def run(self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest) -> None:
        """Train, test and save. `results` holds what is known so far, also when this raises."""
        with lightning_quieted():
            trainer, run = self._set_up(folder, config, stop)
            with explaining_lack_of_memory(lambda: run.data.last_batch), kernels_for(self.device, self.precision):
                self._train(trainer, run)
                if run.pausing:
                    self.results["status"] = "pruned"
                    return
                self._go_back_to_best(folder)
                self._calibrate(trainer.strategy.root_device)
                self._test(trainer, run)
            peaks = self.ranks.gather(self.peaks())
            self.results |= {key: max(of_rank[key] for of_rank in peaks) for key in peaks[0]}
            model = self._whole_model()
            if self.ranks.first:
                self._finish_folder(model, trainer.strategy.root_device, config, folder)

    def _set_up(
        self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest
    ) -> tuple[lightning.Trainer, RunCallback]:
        """Build Lightning's parts, at the point that the folder's latest checkpoint has reached."""
        checks.place_model_checkpoints(self.callbacks, folder)
        self.ranks.from_first(lambda: list(map(settle_interrupted_save, folder.checkpoints)))
        if checkpoint := load_latest(folder, self._load_checkpoint):
            refuse_changes(json.loads(checkpoint["settings"]), config, folder)
            checks.refuse_other_callbacks(checkpoint.get("user_callbacks", []), self.callbacks, folder)
            self.state = state_of(checkpoint)
            notice(f"Resuming at epoch {self.state.progress:.4g}, after step {self.state.step}.")
        elif self._fork:
            self.state = state_of(checkpoint := self._fork.begin(folder, self.ranks))
            self.results["parent/step"] = self.state.step
            notice(f"Forking at epoch {self.state.progress:.4g}, after step {self.state.step}.")
        require(
            len(set(self.ranks.gather(self.state.step))) == 1,
            f"The ranks find different checkpoints in {folder.path}. To resume, every node needs the same folder.",
        )
        module, data = self._make_module(), DataModule(self.prepared, self.state, self.ranks, self.model)
        module.train_precision, module.test_precision = self.precision, self.test_precision
        data.feedback.lend_model = lambda: self._predictor(trainer.strategy.root_device)
        if checkpoint and checkpoint.get("feedback"):
            data.feedback.load_state_dict(checkpoint["feedback"])
        run = RunCallback(module, data, folder, self.monitor, stop, to_json(config), checks.class_names(self.callbacks))
        run.pause_at = self.pause_at
        files = CheckpointFiles(checkpoint)
        self._resume_from = folder.last_checkpoint if checkpoint else None
        trainer = make_trainer(run, self.callbacks, self.strategy, files, self.device, self.precision)
        return trainer, run

    def _predictor(self, device: torch.device) -> Predictor:
        model = self._whole_model()
        model = model.to(device) if self.ranks.first else model
        return Predictor(model, self.task, self.prepared.eval_padding, precision=self.test_precision)

    def _train(self, trainer: lightning.Trainer, run: RunCallback) -> None:
        """Take the steps that are left, and see that the last weights have been validated."""
        state = self.state
        try:
            if self.prepared.epochs:
                self._fit(trainer, run)
                self._tell_of_early_end()
            else:
                notice(
                    "trainer.max_epochs=0 scores the weights as they start. They are untrained, except for those that "
                    "a pretrained model or init_from brings."
                )
                checks.tell_of_lost_tokens(self.prepared, None)
            state.done = True
            if state.validated_step != state.step:
                state.validation_due = True
                trainer.validate(run.module, datamodule=run.data, verbose=False)
                run.after_validation()
            if self._reports_start and not state.step:
                state.start = {f"start/{key}": value for key, value in state.best.items() if key.startswith("val/")}
        finally:
            run.data.close()
            self.results |= self._training_results()
        if self.task.skipped_key:
            self.results[self.task.skipped_key] = len(set().union(*self.ranks.gather(state.skipped)))
        self.results["weights/digest"] = self.ranks.from_first(partial(weights_digest, self._whole_model()))

    def _fit(self, trainer: lightning.Trainer, run: RunCallback) -> None:
        module, data = run.module, run.data
        with progress("Training", self.prepared.epochs, self.experiment.trainer.enable_progress_bar) as show:
            run.show_progress, started = show, time.monotonic()
            if not self.state.done:
                data.feedback.start()
            window = None if self.state.done else data.start()
            run.waited_for_data = time.monotonic() - started
            checks.tell_of_lost_tokens(self.prepared, window)
            if window:
                probe(trainer, module, data, window)
            if self._reports_start and not self.state.step and not self.state.start:
                run.score_start(trainer.strategy.root_device)
            del window  # or it would stay in memory for the whole training
            try:
                trainer.fit(module, datamodule=data, ckpt_path=self._resume_from)
            except Exception:
                # The weights are sound, and the source or the transform may be mended. Saving takes every rank, and
                # the others may not have failed.
                if data.failed and self.ranks.count == 1:
                    run.save_last_whole_step()
                raise
        data.feedback.tell_of_unused_stages()

    @property
    def _reports_start(self) -> bool:
        return self.experiment.model_needs.pretrained is not None and len(self.prepared.corpus.val) > 0

    def _tell_of_early_end(self) -> None:
        state, epochs = self.state, self.prepared.epochs
        if not state.done:
            notice(f"The data ran out at epoch {state.progress:.4g} of {epochs}.")
        if state.progress >= epochs and state.step < (self.experiment.trainer.max_steps or 0):
            notice(f"The last epoch ended at step {state.step}, before trainer.max_steps. Raise trainer.max_epochs.")

    def _go_back_to_best(self, folder: RunFolder) -> None:
        best = self._load_best(folder.best_checkpoint)
        if best is None:
            raise UsageError(f"{folder.best_checkpoint} is missing or damaged. Remove the .ckpt files to train again.")
        self.results |= best  # after a resume that was not exact, the file may be from before the kill

    def _calibrate(self, device: torch.device) -> None:
        """Let the task fit its calibration on the validation rows. Only the first rank has the best weights by now."""
        if not self.task.calibrates:
            return
        model, val = self._whole_model(), self.prepared.plain_val

        def fit() -> dict[str, Any]:
            with evaluating(model.to(device)):
                passes = (run_model(model, self.task, batch, self.test_precision) for batch in val.batches())
                return self.task.calibrate(((one.logits, one.batch) for one in passes), val.table)

        self.task.calibration = self.ranks.from_first(fit)
        self.results |= self.task.calibration_results()

    def _test(self, trainer: lightning.Trainer, run: RunCallback) -> None:
        if not len(self.prepared.corpus.test):
            return
        trainer.test(run.module, datamodule=run.data, verbose=False)
        if self.ranks.first and run.tested:
            scored, scores = run.tested
            self.results |= scores
            self.results |= outputs.write_test(self.prepared, self.task, scored, str(self.monitor.metric), run.folder)

    def _finish_folder(self, model: Model, device: torch.device, config: Mapping[str, Any], folder: RunFolder) -> None:
        """Write the split, model/ and what the task makes with the model, and score the baselines."""
        prepared, experiment, task = self.prepared, self.experiment, self.task
        outputs.write_split(prepared.corpus, folder)
        outputs.write_model(prepared, task, model, self.test_precision, config, folder)
        if type(task).after_training is not Task.after_training and task.settings.samples.count:
            model.to(device)  # only then, since a sharded model has been put together on the host and may not fit
        findings = task.after_training(model, prepared.eval_padding, prepared.corpus, experiment.seed)
        self.results |= outputs.write_findings(findings, experiment.logger, folder)
        splits = {"val": prepared.plain_val, "test": prepared.test}
        if "val" in prepared.pipeline.refresh.splits:  # the model's score is then of other texts
            del splits["val"]
        self.results |= score_baselines(task, prepared.corpus, splits, experiment.cache, str(self.monitor.metric))

    # What the run reports.

    def _training_results(self) -> dict[str, Any]:
        state = self.state
        return {
            **state.start,
            **state.best,
            "progress/epoch": state.progress,
            "progress/steps": state.step,
            "progress/max_epochs": self.prepared.epochs,
            **padding_shares(state.counts or self.prepared.test.counts()),
            "speed/real_tokens_per_s": state.counts.get("real_tokens", 0) / state.step_seconds if state.step else None,
            "time/train_s": state.train_seconds,
            **state.source_report,
        }

    def facts(self) -> dict[str, Any]:
        return {
            "task": self.prepared.corpus.task,
            "monitor": self.monitor.metric,
            "monitor/mode": self.monitor.mode,
            **{directions.PREFIX + name: mode for name, mode in self.task.all_directions.items()},
            "model/parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            **self.model.facts,
            **({"optim/lr": self.experiment.optim.lr} if self.experiment.optim.lr_is_auto else {}),
            "device": self.device,
            "precision": self.precision,
            **({"precision/evaluation": self.test_precision} if self.test_precision != self.precision else {}),
            "ranks": self.ranks.count,
            **({"parent/step": self._fork.step} if self._fork else {}),
            **({"fast_dev_run": True} if self.experiment.trainer.fast_dev_run else {}),
            "threads": torch.get_num_threads(),
        }

    def peaks(self) -> dict[str, float]:
        """Return this rank's peaks of memory so far, or those of the fullest rank if they are known and higher."""
        own = {"memory/peak_mb": host_peak_mb(), **gpu_peak(self.device)}
        return {key: max(value, self.results.get(key, 0)) for key, value in own.items()}

    # What a sharded run does differently.

    def _make_module(self) -> Module:
        return Module(self.model, self.task, self.prepared, self.state, self.ranks)

    def _load_checkpoint(self, path: Path) -> Checkpoint | None:
        return load_checkpoint(path, self.model)

    def _load_best(self, path: Path) -> dict[str, Any] | None:
        """Load the best weights and return their scores. Before it tests, Lightning hands them to the other ranks."""

        def load() -> dict[str, Any] | None:
            checkpoint = self._load_checkpoint(path)
            return checkpoint and checkpoint["run"]["best"]

        return self.ranks.from_first(load)

    def _whole_model(self) -> Model:
        """Return a model that the first rank can use alone. Every rank calls this, since it may hold a shard."""
        return self.model
