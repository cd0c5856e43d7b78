"""Augmenting speech. Speed and noise are drawn for each row and applied when it is decoded; SpecAugment on batches."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from runner.data.audio.effects import with_noise, with_speed
from runner.data.batch import Batch, tensor_like
from runner.data.corpus import Columns
from runner.errors import Between, Share, require

Speed = Annotated[float, Between(0.5, 2)]
ZeroOrMore = Annotated[int, Between(0)]


def _audio(columns: Columns, transform: str) -> str:
    require(columns.audio, f"{transform} cannot apply: the data has no audio.")
    return columns.audio[0]


def change_speed(
    row: dict[str, Any], rng: np.random.Generator, columns: Columns, low: Speed = 0.9, high: Speed = 1.1
) -> dict[str, str]:
    """Play the clip from `low` to `high` times as fast."""
    name = _audio(columns, "change_speed")
    require(low <= high, f"change_speed: low={low} is above high={high}.")
    return {name: with_speed(row[name], rng.uniform(low, high))}


def add_noise(
    row: dict[str, Any],
    rng: np.random.Generator,
    columns: Columns,
    p: Share = 0.5,
    low_db: float = 15.0,
    high_db: float = 40.0,
) -> dict[str, str]:
    """Add white noise, with probability `p`, at a signal-to-noise ratio from `low_db` to `high_db`."""
    name = _audio(columns, "add_noise")
    require(low_db <= high_db, f"add_noise: low_db={low_db} is above high_db={high_db}.")
    noisy = with_noise(row[name], rng.uniform(low_db, high_db), int(rng.integers(2**31)))
    return {name: noisy if rng.random() < p else row[name]}


def spec_augment(
    batch: Batch,
    rng: np.random.Generator,
    columns: Columns,
    time_masks: ZeroOrMore = 2,
    time_share: Share = 0.05,
    frequency_masks: ZeroOrMore | None = None,
    frequency_share: Share = 0.15,
) -> Batch:
    """Set stretches of time, and bands, to 0, which is the mean. Each is up to its share of the clip, or of the bands.

    `frequency_masks` is 2 unless given; a waveform has no bands, and gets none.
    """
    name = _audio(columns, "spec_augment")
    field = batch.fields[name]
    require(
        field.bins or not frequency_masks,
        "spec_augment: frequency_masks cannot apply, since this model takes the waveform. Set it to null.",
    )

    def stretches(real: Any, count: int, share: float) -> Any:
        """Mark `count` runs within each row's real places, as bools like `real` [B, N]."""
        places, lengths = (real.cumsum(1) - 1)[:, None], real.sum(1)[:, None, None]
        size, start = tensor_like(lengths.float(), rng.random((2, len(real), count, 1)))
        size = (size * ((lengths * share).floor() + 1)).long()
        start = (start * (lengths - size + 1)).long()
        return ((places >= start) & (places < start + size)).any(1) & real

    hidden = stretches(field.mask, time_masks, time_share)
    if field.bins:
        count = 2 if frequency_masks is None else frequency_masks
        bands = stretches(field.mask.new_ones((len(hidden), field.bins)), count, frequency_share)
        bands = bands.repeat(1, field.values.shape[2] // field.bins)  # a step may be several frames side by side
        hidden = hidden[:, :, None] | (bands[:, None] & field.mask[:, :, None])
    return replace(batch, fields={name: replace(field, values=field.values.masked_fill(hidden, 0))})
