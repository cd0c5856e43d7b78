"""The `refresh/*` keys, which show that redrawing the training or the validation rows took effect."""

from typing import Any

import pyarrow as pa
import xxhash

from runner.console import excerpt, notice
from runner.data.cache import digest_texts
from runner.data.epoch import Step
from runner.data.items import Items
from runner.data.split import as_plain_text
from runner.training.experiment import Prepared
from runner.training.loop.state import RunState

_EXAMPLES = 3
_EPOCHS_SHOWN = 3


def training_refresh(prepared: Prepared, state: RunState, step: Step) -> dict[str, Any]:
    """Return the keys once all windows of an epoch whose items were redrawn have been seen."""
    window, refresh = step.window, prepared.pipeline.refresh
    if "train" not in refresh.splits or not refresh.refreshes_at(window.epoch):
        return {}
    if step.number == 0:
        _add(state.refresh, prepared, window.table, window.items)
    if not state.refresh or not (window.source.end == 1 or step.ends_epoch):
        return {}
    sums, state.refresh = state.refresh, {}
    return _report(sums, prepared, window.epoch, "Refresh", "refresh")


def validation_refresh(prepared: Prepared, state: RunState) -> dict[str, Any]:
    """Return the keys under `refresh/val`, if this validation is the first on rows that were redrawn."""
    refresh = prepared.pipeline.refresh
    epoch = refresh.latest(state.epoch)
    if "val" not in refresh.splits or not refresh.refreshes_at(epoch) or epoch == state.val_refresh:
        return {}
    state.val_refresh = epoch
    held_out, sums = prepared.val(state.epoch), dict[str, Any]()
    _add(sums, prepared, held_out.table, held_out.items)
    return _report(sums, prepared, epoch, "Refresh of the validation rows", "refresh/val")


def _add(sums: dict[str, Any], prepared: Prepared, table: pa.Table, items: Items) -> None:
    first_texts = table[prepared.corpus.columns.inputs[0]][:_EXAMPLES].to_pylist()
    sums.setdefault("examples", [excerpt(text, 100) for text in first_texts])
    sums["items"] = sums.get("items", 0) + len(table)
    sums["tokens"] = sums.get("tokens", 0) + int(items.lengths.sum())
    columns = [as_plain_text(table[name]) for name in table.column_names if not name.startswith("_")]
    # A sum, because the windows come in a new order each epoch.
    sums["digest"] = (sums.get("digest", 0) + xxhash.xxh32_intdigest(digest_texts(columns).encode())) % 2**32


def _report(sums: dict[str, Any], prepared: Prepared, epoch: int, title: str, prefix: str) -> dict[str, Any]:
    sums["digest"] = f"{sums['digest']:08x}"
    if epoch < _EPOCHS_SHOWN or epoch == prepared.pipeline.refresh.stage(epoch).epoch:
        shown = "".join(f"\n  {example}" for example in sums["examples"])
        if epoch == _EPOCHS_SHOWN - 1:
            shown += "\n  Later refreshes are in metrics.jsonl only."
        notice(
            f"{title} at epoch {epoch}: {sums['items']:,} items, {sums['tokens']:,} tokens, digest "
            f"{sums['digest']}{shown}"
        )
    return {f"{prefix}/{key}": value for key, value in sums.items()}
