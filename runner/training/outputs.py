"""What a finished training leaves in its folder: model/, predictions, the worst of them, and samples."""

import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.torch

from runner.console import excerpt, notice
from runner.data.corpus import ID
from runner.data.seeds import Purpose, integer_seed
from runner.inference.predictor import Predictor
from runner.runs.atomic import replacing, write_text
from runner.runs.folder import MODEL_FACTS, MODEL_WEIGHTS, RunFolder, to_json, write_yaml
from runner.runs.migrate import stamped
from runner.runs.own_code import own_code
from runner.runs.spreadsheet import write_csv
from runner.tasks.answers.task import Seq2Seq
from runner.tasks.base import Scored
from runner.training.loop.module import Module

_WORST_ROWS = 20
_ROWS_AT_ONCE = 1000
_SAMPLES_LOGGED = 100
_OUTPUTS_LOGGED = 1000


def write_model(module: Module, config: Mapping[str, Any], folder: RunFolder) -> None:
    sizes = module.prepared.sizes(module.task)
    with replacing(folder.model_dir) as draft:
        draft.mkdir()
        write_yaml(draft / "config.yaml", config)
        facts = stamped({"data/digest": module.prepared.corpus.digest, **own_code(config)})
        facts |= {"precision": module.test_precision, "calibration": vars(module.task.calibration)}
        (draft / MODEL_FACTS).write_text(
            to_json(facts | {"sizes": {"max_length": sizes.max_length, "packed": sizes.packed}})
        )
        module.prepared.encoding.save(draft)
        module.model.save_extras(draft)
        # One copy of tied weights. They are cloned since safetensors refuses the views that cuDNN makes of an RNN's.
        distinct = {(tensor.data_ptr(), tensor.shape): name for name, tensor in module.model.state_dict().items()}
        weights = module.model.state_dict()
        safetensors.torch.save_file(
            {name: weights[name].cpu().contiguous().clone() for name in distinct.values()}, draft / MODEL_WEIGHTS
        )
    module.prepared.experiment.logger.log_model(folder.model_dir)


def write_predictions(module: Module, scored: Scored, rows: pa.Table, folder: RunFolder) -> None:
    ids = rows[ID].to_pylist()
    places = np.argsort(-module.task.badness(scored, rows), kind="stable")[:_WORST_ROWS]
    header, worst_predictions = module.task.table(scored.take(places))
    # A table of Python numbers takes four times the memory of its array, so it is made a part at a time.
    parts = np.split(np.arange(len(ids)), range(_ROWS_AT_ONCE, len(ids), _ROWS_AT_ONCE))
    predictions = (values for part in parts for values in module.task.table(scored.take(part))[1])
    predicted = ([row_id, *values] for row_id, values in zip(ids, predictions, strict=True))
    if changed := write_csv(folder.predictions_file, ["id", *header], predicted):
        notice(
            f"Cells of predictions.csv that got a leading apostrophe, since a spreadsheet would run them as formulas: "
            f"{changed:,}. For a file without: python -m runner predict {shlex.quote(str(folder.path))} --raw"
        )

    if as_scored := module.task.as_scored(scored, rows):
        lines = ([row_id, *values] for row_id, values in zip(ids, as_scored[1], strict=True))
        write_csv(folder.path / "scored.csv", ["id", *as_scored[0]], lines)

    columns = module.prepared.corpus.columns
    worst = [
        [ids[place], *(excerpt(row[name], 500) for name in columns.used), *values]
        for place, row, values in zip(places, rows.take(places).to_pylist(), worst_predictions, strict=True)
    ]
    worst_header = ["id", *(f"{'true' if name in columns.target else 'input'}: {name}" for name in columns.used)]
    worst_header += [f"model: {name}" for name in header]
    if as_scored:
        worst_header += as_scored[0]
        worst = [row + as_scored[1][place] for row, place in zip(worst, places, strict=True)]
    write_csv(folder.path / "worst.csv", worst_header, worst)
    module.prepared.experiment.logger.log_table("worst", worst_header, worst)


def write_generated(module: Module, scored: Scored, rows: pa.Table, folder: RunFolder) -> dict[str, str]:
    """Write each decoded test input with its output and references, and return the `signature/*` keys.

    It is JSON Lines, which keeps every text exactly as it was scored.
    """
    if not isinstance(module.task, Seq2Seq):
        return {}
    records, signatures = module.task.written(scored, rows)
    if records:
        write_text(folder.path / "outputs.jsonl", "".join(to_json(record) + "\n" for record in records))
        table = [
            [record["id"], str(record["input"]), record["output"], "\n".join(record["references"]), record["hit_limit"]]
            for record in records[:_OUTPUTS_LOGGED]
        ]
        module.prepared.experiment.logger.log_table("outputs", list(records[0]), table)
    return signatures


def write_samples(module: Module, folder: RunFolder) -> dict[str, float | None]:
    """Write the samples, and return the `samples/*` keys."""
    experiment = module.prepared.experiment
    settings = experiment.samples
    if isinstance(module.task, Seq2Seq) or not module.task.causal or not settings.count:
        return {}
    model = module.model.to(module.trainer.strategy.root_device)
    predictor = Predictor(model, module.task, module.prepared.eval_padding)
    seed = integer_seed(experiment.seed, Purpose.SAMPLING)
    samples = predictor.sample(settings.count, settings.temperature, settings.max_length, seed)
    write_csv(folder.path / "samples.csv", ["sample"], ([sample] for sample in samples))
    experiment.logger.log_table("samples", ["sample"], [[sample] for sample in samples[:_SAMPLES_LOGGED]])
    return {f"samples/{key}": value for key, value in module.prepared.corpus.judge_samples(samples).items()}
