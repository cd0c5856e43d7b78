"""Having a model write: inputs are decoded in batches of like length, and come back as texts in their own order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from runner.data.encoding import Encoding
from runner.data.padding import BatchPlan, Padding
from runner.data.padding.collate import collate
from runner.errors import require
from runner.models.base import Model
from runner.models.search import Search

RankShare = tuple[int, int]  # this rank, and the number of ranks


@dataclass(frozen=True)
class Output:
    text: str
    hit_limit: bool = False  # the length limit came before the model stopped by itself
    readable: bool = True  # false for a clip that could not be decoded


def group_inputs(rows: pa.Table, names: Sequence[str]) -> list[list[int]]:
    """Return the places of the rows that share each distinct input."""
    places: dict[tuple[Any, ...], list[int]] = {}
    for place, cells in enumerate(zip(*(rows[name].to_pylist() for name in names), strict=True)):
        places.setdefault(cells, []).append(place)
    return list(places.values())


@torch.no_grad()
def answer_rows(
    model: Model, encoding: Encoding, rows: pa.Table, padding: Padding, settings: Search, share: RankShare = (0, 1)
) -> dict[int, Output]:
    """Return what an encoder-decoder writes for this rank's share of the rows, by their place in `rows`."""
    field: Any = encoding.target
    settings = replace(settings, max_length=min(settings.max_length, field.positions))
    items = replace(encoding.encode(rows.drop_columns([*{*field.columns} & {*rows.column_names}])), target=None)
    lengths = padding.kept(np.pad(items.lengths, ((0, 0), (0, 1))))  # the padding counts the answer too
    widths, device = padding.widths(lengths), next(model.parameters()).device
    outputs = {}
    for places in list(_batches(np.arange(len(rows)), lengths[:, 0], padding, settings))[share[0] :: share[1]]:
        batch = collate(items, BatchPlan(places, widths[places].max(axis=0)), padding).tensors()
        (inputs,) = batch.fields.values()
        intact = [True] * len(places) if inputs.intact is None else inputs.intact.tolist()
        written = model.generate(batch.map(lambda tensor: tensor.to(device)), settings)
        for place, ids, readable in zip(places.tolist(), written, intact, strict=True):
            outputs[place] = _output(ids, settings, field.decode) if readable else Output("", readable=False)
    return outputs


@torch.no_grad()
def continue_prompts(
    model: Model,
    prompts: list[list[int]],
    padding: Padding,
    settings: Search,
    decode: Callable[[list[int]], str],
    share: RankShare = (0, 1),
) -> dict[int, Output]:
    """Return what a causal model writes after this rank's share of the prompts, by their place in `prompts`."""
    lengths = np.array([len(prompt) for prompt in prompts], dtype=np.int64)
    limits = np.full(len(prompts), settings.max_length)
    positions = model.most_positions(int(padding.limits[0]))
    if positions is not None:
        limits = np.minimum(limits, positions + 1 - lengths)  # the last token is written, and never read
        require(
            (limits > 0).all(),
            f"A prompt has {lengths.max(initial=0):,} tokens, and the model takes {positions:,}. Shorten it.",
        )
    # The prompts of a batch have the same limit, so that no output depends on the others in its batch.
    batches = [
        (places, replace(settings, max_length=limit))
        for limit in np.unique(limits).tolist()
        for places in _batches(np.flatnonzero(limits == limit), lengths, padding, settings)
    ]
    outputs: dict[int, Output] = {}
    for places, own_settings in batches[share[0] :: share[1]]:
        written = model.continue_prompts([prompts[place] for place in places], own_settings)
        outputs |= {place: _output(ids, settings, decode) for place, ids in zip(places.tolist(), written, strict=True)}
    return outputs


def _batches(places: np.ndarray, lengths: np.ndarray, padding: Padding, settings: Search) -> Iterator[np.ndarray]:
    """Yield batches, the longest inputs first. Each beam counts as a row, and a budget counts the tokens to come."""
    places = places[np.argsort(-lengths[places], kind="stable")]
    while len(places):
        height = padding.batch_size or (padding.budget or 0) // (int(lengths[places[0]]) + settings.max_length)
        batch, places = np.split(places, [max(1, height // settings.beams)])
        yield batch


def _output(ids: list[int], settings: Search, decode: Callable[[list[int]], str]) -> Output:
    stop = next((place for place, token in enumerate(ids) if token in settings.stop_ids), None)
    return Output(decode(ids[:stop]), hit_limit=stop is None)
