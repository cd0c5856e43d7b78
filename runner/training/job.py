"""One run, from prepared data to a finished folder: build and check the model, train or go on, test the best."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from runner.console import notice, progress
from runner.data.corpus import SOURCE
from runner.data.held_out import HeldOut
from runner.data.padding.steps import padding_shares
from runner.data.seeds import Purpose, generator, integer_seed
from runner.errors import UsageError, require
from runner.inference.predictor import Predictor
from runner.models.base import Model
from runner.models.precision import kernels_for
from runner.runs import directions
from runner.runs.folder import RunFolder, to_json
from runner.runs.same_run import refuse_changes
from runner.tasks.base import Task
from runner.tasks.checks import check_class_weights, check_model
from runner.tasks.classification.calibration import Calibration
from runner.training import outputs, row_outputs
from runner.training.baselines import check_baseline, score_baselines
from runner.training.calibrating import check_calibrate, fit_calibration
from runner.training.devices import choose_device, trains_in_bf16_on_cpu
from runner.training.experiment import Prepared
from runner.training.loop.callback import RunCallback
from runner.training.loop.checkpoints import Checkpoint, CheckpointFiles, load_checkpoint, load_latest
from runner.training.loop.datamodule import DataModule
from runner.training.loop.module import Module, seed_everything
from runner.training.loop.probe import probe
from runner.training.loop.state import RunState, state_of, weights_digest
from runner.training.loop.trainer import choose_strategy, lightning_quieted, make_trainer
from runner.training.loop.user_callbacks import (
    check_callbacks,
    class_names,
    place_model_checkpoints,
    refuse_other_callbacks,
)
from runner.training.lost_tokens import tell_of_lost_tokens
from runner.training.memory import explaining_lack_of_memory, gpu_peak, host_peak_mb
from runner.training.process import StopRequest, keep_freed_memory
from runner.training.ranks.group import Ranks
from runner.training.settings import Monitor

_ROWS_TO_CHECK = 3


class Job:
    """Trains and tests one model. Making a Job writes nothing, and refuses whatever can be told before training."""

    def __init__(self, prepared: Prepared, ranks: Ranks, callbacks: Sequence[Any] = ()) -> None:
        keep_freed_memory()
        self.prepared, self.ranks, self.experiment = prepared, ranks, prepared.experiment
        self.device, self.precision = choose_device(self.experiment.trainer)
        self.task: Task = self.experiment.make_task(prepared.encoding)
        seed_everything(integer_seed(self.experiment.seed, Purpose.INITIAL_WEIGHTS))
        self.model = self.experiment.make_model(prepared.sizes(self.task))
        self.scores_in_float32 = trains_in_bf16_on_cpu(self.experiment, self.device, self.model)
        if self.scores_in_float32:
            self.precision = "bf16-mixed"
        if self.experiment.optim.lr_is_auto:
            self.experiment.optim.lr = self.model.default_lr
        with explaining_lack_of_memory():
            self.monitor = self._check()
        self.callbacks = [*self.experiment.make_callbacks(), *callbacks]
        check_callbacks(self.callbacks)
        self.strategy = choose_strategy(self.experiment.make_strategy(), ranks)
        self.state = RunState()
        self.results: dict[str, Any] = {}

    def _check(self) -> Monitor:
        prepared, corpus = self.prepared, self.prepared.corpus
        check_calibrate(self.experiment.calibrate, self.task, corpus.val)
        rows = corpus.train.slice(0, _ROWS_TO_CHECK)
        batches = HeldOut.of(rows, prepared.encoding, prepared.eval_padding).batches()
        batch = next(batches).tensors()
        for stage in prepared.pipeline.refresh.stages:
            for transform in stage.batch_transforms:
                transform.check(
                    batch.map(torch.clone), generator(0, Purpose.BATCH_TRANSFORM), **prepared.pipeline.offered
                )
        scored = check_model(self.model, self.task, batch, prepared.sizes(self.task).packed)
        if corpus.class_weights is not None:
            check_class_weights(self.model, self.experiment.make_task, prepared.encoding, batch)
        check_baseline(prepared, self.task)
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        require(trainable, "The model has no parameters to train. Assign its layers to attributes in __init__.")
        self.experiment.optim.build(self.model)
        # A row that was split can be scored only with all its items, unless its score is a sum over tokens.
        others = (
            []
            if self.task.causal
            else [check_model(self.model, self.task, one_batch.tensors(), False) for one_batch in batches]
        )
        scored = self.task.join([scored, *others])
        known = ["loss", *self.task.metrics(scored, rows.take(scored.rows))]
        if SOURCE in corpus.val.column_names:
            known += [f"{metric}/{source}" for metric in known for source in corpus.val[SOURCE].unique().to_pylist()]
            for key in known:
                require(
                    known.count(key) == 1,
                    f"val/{key} would be both a label's score and a source's. Rename that source.",
                )
        if self.experiment.trainer.fast_dev_run:
            notice("trainer.fast_dev_run scores only the first held-out rows. Do not report its results.")
        given = self.experiment.monitor
        idle = given in (Monitor(), Monitor(metric="val/loss"))  # a data set may suggest that one
        require(len(corpus.val) or idle, "monitor.* cannot apply: there are no validation rows.")
        if "val" in prepared.pipeline.refresh.splits:
            notice(
                "The validation rows are redrawn too, so their scores move with each refresh and not only "
                "with the model."
            )
        return given.settled(self.task.monitor, known, self.task.all_directions)

    def run(self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest) -> None:
        """Train, test and save. `results` holds what is known so far, also when this raises."""
        try:
            with lightning_quieted():
                self._run(folder, config, stop)
        except MisconfigurationException as error:
            raise UsageError(f"Lightning refuses this setup: {error}") from error

    def _run(self, folder: RunFolder, config: Mapping[str, Any], stop: StopRequest) -> None:
        place_model_checkpoints(self.callbacks, folder)
        if checkpoint := load_latest(folder, self._load_checkpoint):
            refuse_changes(json.loads(checkpoint["settings"]), config, folder)
            refuse_other_callbacks(checkpoint.get("user_callbacks", []), self.callbacks, folder)
            self.state = state_of(checkpoint)
            notice(f"Resuming at epoch {self.state.progress:.4g}, after step {self.state.step}.")
        files, resume_from = CheckpointFiles(checkpoint), folder.last_checkpoint if checkpoint else None
        feedback = checkpoint.get("feedback") if checkpoint else None
        del checkpoint
        require(
            len(set(self.ranks.gather(self.state.step))) == 1,
            f"The ranks find different checkpoints in {folder.path}. To resume, every node needs the same folder.",
        )
        module = self._make_module()
        module.train_precision = self.precision
        module.test_precision = "32-true" if self.scores_in_float32 else self.precision
        data = DataModule(self.prepared, self.state, self.ranks)
        if feedback:
            data.feedback.load_state_dict(feedback)
        callback = RunCallback(module, data, folder, self.monitor, stop, to_json(config), class_names(self.callbacks))
        trainer = make_trainer(callback, self.callbacks, self.strategy, files, self.device, self.precision)
        with explaining_lack_of_memory(lambda: data.last_batch), kernels_for(self.device, self.precision):
            try:
                self._train(trainer, callback, resume_from)
            finally:
                data.close()
                self.results |= self._training_results()
            if self.task.skipped_key:
                self.results[self.task.skipped_key] = len(set().union(*self.ranks.gather(self.state.skipped)))
            self.results["weights/digest"] = self.ranks.from_first(partial(weights_digest, self._whole_model()))
            self._test(trainer, callback)
        peaks = self.ranks.gather(self.peaks())
        self.results |= {key: max(rank_peaks[key] for rank_peaks in peaks) for key in peaks[0]}
        module.model = self._whole_model()
        if self.ranks.first:
            row_outputs.write_split(self.prepared.corpus, folder)
            outputs.write_model(module, config, folder)
            self.results |= outputs.write_samples(module, folder)
            self.results |= score_baselines(self.prepared, str(self.monitor.metric))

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
        model: Model = self.model
        return model

    def peaks(self) -> dict[str, float]:
        """Return this rank's peaks of memory so far, or those of the fullest rank if they are known and higher."""
        own = {"memory/peak_mb": host_peak_mb(), **gpu_peak(self.device)}
        return {key: max(value, self.results.get(key, 0)) for key, value in own.items()}

    def _train(self, trainer: Any, callback: RunCallback, resume_from: Path | None) -> None:
        state, module, data = self.state, callback.module, callback.data
        told = False
        if not self.prepared.epochs:
            notice(
                "trainer.max_epochs=0 scores the weights as they start. They are untrained, except for those that a "
                "pretrained model or init_from brings."
            )
        else:
            with progress("Training", self.prepared.epochs, self.experiment.trainer.enable_progress_bar) as show:
                callback.show_progress = show
                if not state.done:
                    started = time.monotonic()
                    data.start()
                    if window := data.next_window():
                        callback.waited_for_data = time.monotonic() - started
                        told = tell_of_lost_tokens(window.lengths, window.stage.padding, "training items", "padding")
                        probe(trainer, module, data, window)
                        del window
                try:
                    trainer.fit(module, datamodule=data, ckpt_path=resume_from)
                except Exception:
                    # The weights are sound, and the source or the transform may be mended. Saving takes every rank,
                    # and the others may not have failed.
                    if data.failed and self.ranks.count == 1:
                        callback.save_last_whole_step()
                    raise
            data.feedback.tell_of_unused_stages()
            if not state.done:
                notice(f"The data ran out at epoch {state.progress:.4g} of {self.prepared.epochs}.")
            if state.progress >= self.prepared.epochs and state.step < (self.experiment.trainer.max_steps or 0):
                notice(
                    f"The last epoch ended at step {state.step}, before trainer.max_steps. Raise trainer.max_epochs."
                )
        if not told:
            self._tell_of_tokens_lost_in_scoring()
        state.done = True
        if state.validated_step != state.step:
            state.validation_due = True
            trainer.validate(module, datamodule=data, verbose=False)
            callback.after_validation()

    def _tell_of_tokens_lost_in_scoring(self) -> None:
        prepared, padding = self.prepared, self.prepared.eval_padding
        own_limit = (padding.limits != prepared.paddings[0].limits).any()
        held_out = prepared.test if len(prepared.corpus.test) else prepared.plain_val
        tell_of_lost_tokens(
            held_out.items.lengths, padding, "held-out rows", "padding.eval" if own_limit else "padding"
        )

    def _test(self, trainer: Any, callback: RunCallback) -> None:
        module, folder = callback.module, callback.folder
        best = self._load_best(folder.best_checkpoint)
        if best is None:
            raise UsageError(f"{folder.best_checkpoint} is missing or damaged. Remove the .ckpt files to train again.")
        self.results |= best  # after a resume that was not exact, the file may be from before the kill
        self._calibrate(module, trainer.strategy.root_device)
        rows = self.prepared.corpus.test
        if not len(rows):
            return
        trainer.test(module, datamodule=callback.data, verbose=False)
        if self.ranks.first and callback.tested:
            scored, scores = callback.tested
            self.results |= scores
            outputs.write_predictions(module, scored, rows, folder)
            by_row = row_outputs.write_rows(self.task, scored, rows, scores, "test", folder)
            monitors = {self.task.monitor, str(self.monitor.metric).removeprefix("val/")}
            self.results |= row_outputs.intervals(by_row, monitors)
            row_outputs.write_classes(self.task, scored, rows, folder, self.experiment.logger)
            self.results |= outputs.write_generated(module, scored, rows, folder)

    def _calibrate(self, module: Module, device: torch.device) -> None:
        """Fit the temperature and thresholds on the first rank, which alone has the best weights by now."""
        settings, prepared = self.experiment.calibrate, self.prepared
        if not (settings.temperature or settings.thresholds):
            return
        model = self._whole_model()

        def fit() -> Calibration:
            predictor = Predictor(model.to(device), self.task, prepared.eval_padding, precision=module.test_precision)
            return fit_calibration(settings, predictor, prepared.corpus.val)

        self.task.calibration = self.ranks.from_first(fit)
        self.results |= self.task.calibration.results()

    def _training_results(self) -> dict[str, Any]:
        state = self.state
        return {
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
            **({"precision/evaluation": "32-true"} if self.scores_in_float32 else {}),
            "ranks": self.ranks.count,
            **({"fast_dev_run": True} if self.experiment.trainer.fast_dev_run else {}),
            "threads": torch.get_num_threads(),
        }
