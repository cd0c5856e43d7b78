"""An output keeps its label when a run starts from another, whatever the new data does to the labels."""

import numpy as np
import pytest
from contract_cases import every_case, make_rows
from support import train

import runner
from runner.config.build import build_source
from runner.inference.load import SavedModel


def outputs(folder, rows):
    """Each label's output at every place, or a single entry where the outputs are tokens."""
    model = runner.load(folder)
    if not model.labels:
        return {"losses": model.score(rows).losses}
    if not model.task.per_step:
        return dict(zip(model.labels, model.score(rows).predictions.T, strict=True))
    by_place = np.concatenate([logits.detach().softmax(-1).flatten(0, 1) for logits, _ in model.outputs(rows)])
    return dict(zip(model.labels, by_place.T, strict=True))


@every_case
def test_an_output_keeps_its_label(case, trained, tmp_path):
    """The new data has other rows, the labels in reverse, and two more that the tiny checkpoints can write."""
    first = trained(case).run
    labels = ("bad", *case.labels[::-1], "w9")
    data = case.data_overrides(tmp_path / "data", make_rows(70, labels, seed=1), labels)
    if first.results()["task"] in ("binary", "multiclass"):
        data.append(f"data.labels=[{','.join(labels)}]")
    training = [line for line in case.training_overrides() if not line.startswith(("calibrate", "trainer.max"))]
    second = train(tmp_path / "run", *data, *training, f"init_from={first.path}", "trainer.max_epochs=0")

    model, corpus = runner.load(first.path), build_source(SavedModel.read(first.path).config).open()
    rows = corpus.test.select(model.task.encoding.columns.inputs) if model.labels else corpus.test
    before, after = outputs(first.path, rows), outputs(second.path, rows)
    then, now = (np.array([side[label] for label in before]) for side in (before, after))
    if model.task.target.labels_compete:
        assert (now.max(0) >= np.max(list(after.values()), 0)).all(), "A new label wins before it is trained."
        now = now ** (1 / (model.task.calibration.get("temperature") or 1))
        now /= now.sum(0)
    assert now == pytest.approx(then, abs=1e-4) and np.ptp(then) > 1e-3
    assert len(after) > len(before) or not model.labels
