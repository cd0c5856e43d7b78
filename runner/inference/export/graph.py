"""A model and its task as an ONNX graph for one row of any length, and that graph in the model's place."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from torch.nn import functional

from runner.console import excerpt
from runner.data.batch import Batch, Padded
from runner.errors import UsageError
from runner.inference.export import standalone
from runner.models.base import Model
from runner.tasks.base import Task
from runner.tasks.predictor import Predictor

_OPSET = 17
_OUTPUTS = ["predictions", "logits"]


class _Traced(nn.Module):
    """Takes the arrays that predict.py makes, by position."""

    def __init__(self, predictor: Predictor, sequences: dict[str, str], names: list[str]) -> None:
        super().__init__()
        self.model, self.task, self.sequences, self.names = predictor.model, predictor.task, sequences, names

    def forward(self, *tensors: Tensor) -> tuple[Any, Tensor]:
        named = dict(zip(self.names, tensors, strict=True))
        fields = {column: _padded(_under(f"{name}.", named)) for column, name in self.sequences.items()}
        dense = {name: tensor for name, tensor in named.items() if "." not in name}
        batch = Batch(fields, dense, None, torch.zeros(1, dtype=torch.int64), torch.ones(1), masked=True)
        with _InOnnxOperators():
            logits = self.task.shaped(self.model(batch), batch)
            return self.task.traced_predict(self.task.calibrated(logits), batch), logits


def _under(prefix: str, named: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): named.pop(name) for name in list(named) if name.startswith(prefix)}


def _padded(named: dict[str, Tensor]) -> Padded:
    ids, mask, ngrams = named.pop("input_ids"), named.pop("attention_mask"), _under("ngrams_", named)
    extras = {name: values if name == "token_type_ids" else values.bool() for name, values in named.items()}
    return Padded(ids, mask.bool(), extras=extras).with_derived(ngrams)


def _cumsum(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return (values.long() if values.dtype == torch.bool else values).cumsum(*args, **kwargs)


def _diff(values: Tensor, dim: int = 0) -> Tensor:
    before = (slice(None),) * dim
    return values[(*before, slice(1, None))] - values[(*before, slice(-1))]


def _embedding_bag(rows: Tensor, table: Tensor, offsets: Tensor, per_sample_weights: Tensor, **_: Any) -> Tensor:
    """Sum the bags as differences of a running sum. torch would export a loop over them, which is slow."""
    vectors = (functional.embedding(rows, table) * per_sample_weights[:, None]).double()
    running = torch.cat([vectors.new_zeros(1, table.shape[1]), vectors]).cumsum(0)
    return _diff(running.index_select(0, offsets)).float()


class _InOnnxOperators(torch.overrides.TorchFunctionMode):
    """Replaces what ONNX lacks. A tensor stays one where a task's `predict` ends by making it an array."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced: dict[Any, Any] = {
            Tensor.cumsum: _cumsum,
            Tensor.diff: _diff,
            Tensor.numpy: lambda values: values,
            functional.embedding_bag: _embedding_bag,
        }
        return replaced.get(function, function)(*args, **kwargs or {})


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's doubts. What it wrote is checked afterwards."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def sequence_names(task: Task) -> dict[str, str]:
    """Name each text in the graph. A column's own name could hold any character."""
    columns = [column for field in task.encoding.inputs for column in field.sequences()]
    return {column: f"text{number}" for number, column in enumerate(columns)}


@torch.no_grad()
def write_graph(predictor: Predictor, example: standalone.Arrays, file: Path) -> None:
    """Trace the model. That takes a second, where `torch.export` takes many, and unrolls recurrent layers."""
    axes = {name: {array.ndim - 1: f"{name}.size"} for name, array in example.items() if "." in name}
    axes |= {name: {1: "steps"} for name in _OUTPUTS if predictor.task.per_step}
    traced = _Traced(predictor, sequence_names(predictor.task), list(example)).eval()
    try:
        with _quiet():
            torch.onnx.export(
                traced,
                tuple(map(torch.as_tensor, example.values())),
                str(file),
                input_names=list(example),
                output_names=_OUTPUTS,
                dynamic_axes=axes,
                opset_version=_OPSET,
                dynamo=False,
            )
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise UsageError(
            f"This model cannot be exported: torch cannot write it as ONNX ({excerpt(str(error), 300)}). "
            "Its model/ loads with runner.load."
        ) from error


def quantize(file: Path) -> None:
    """Store matrices and embeddings as integers. With 7 bits of a weight, no processor's sums overflow."""
    graph = onnx.load(file)
    graph.graph.ClearField("value_info")  # the quantiser infers the shapes again, and refuses any that differ
    with _quiet():
        quantize_dynamic(graph, file, ["MatMul", "Gather"], per_channel=True, reduce_range=True)


class GraphModel(Model):
    """Gives an exported graph's logits for a batch, so that the task scores it like any model."""

    def __init__(self, folder: Path, task: Task) -> None:
        super().__init__()
        self.exported, self.names, self.per_step = standalone.Model(folder), sequence_names(task), task.per_step

    def forward(self, batch: Batch) -> Tensor:
        rows = []
        for row in range(len(batch.rows)):
            arrays = {name: values[row : row + 1].numpy() for name, values in batch.dense.items()}
            for column, field in batch.fields.items():
                real = field.mask[row]
                extras = {name: values[row, real].numpy() for name, values in field.extras.items()}
                arrays |= self.exported.inputs.sequence(self.names[column], field.values[row, real].numpy(), **extras)
            logits = torch.as_tensor(self.exported.run(arrays, "logits"))
            rows.append(logits[(real.cumsum(0) - 1).clamp(min=0)] if self.per_step else logits)
        return torch.stack(rows)
