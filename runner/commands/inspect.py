"""`python -m runner inspect`: what the model would be fed in an epoch, made by the pipeline that training uses."""

from collections import Counter
from typing import Any

import numpy as np

from runner.commands.flags import Flags, add_config_flags, composed_from, count
from runner.console import excerpt, printable
from runner.data.batch import Batch
from runner.data.encoding import Encoding
from runner.data.tokenizers.base import Tokenizer
from runner.launch.inspect import inspecting
from runner.runs.folder import to_json

_BAR = 40
_BATCH_ROWS, _BATCH_STEPS = 4, 6


def main(arguments: list[str]) -> int:
    parser = Flags("inspect", "Show what the model would be fed, without training.")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_argument("--epoch", type=count, default=0, metavar="N", help="counted from 0")
    parser.add_argument("--rows", type=count, default=5, metavar="K", help="how many rows and items to show")
    add_config_flags(parser)
    flags = parser.read(arguments)
    with inspecting(composed_from(flags), flags.epoch, flags.rows) as found:
        if flags.json:
            print(to_json(found.facts))
        else:
            _show(found.facts, found.survey.lengths, found.first_batch(), found.prepared.encoding)
    return 0


def _show(facts: dict[str, Any], lengths: dict[str, Counter[int]], batch: Batch | None, encoding: Encoding) -> None:
    lines = [
        f"Data: {facts['data/origin']}, digest {facts['data/digest']}, task {facts['task']}",
        f"Epoch {facts['epoch']}: {facts['epoch/items']:,} items, {facts['epoch/tokens']:,} real tokens, "
        f"{facts['epoch/steps']:,} steps",
        *_feedback(facts),
        *(
            f"  left out ({key.rpartition('/')[2]}): {value:,}"
            for key, value in facts.items()
            if key.startswith("data/dropped/")
        ),
        *(f"  {key}: {value:.4g}" for key, value in facts.items() if key.startswith("source/")),
    ]
    if facts["epoch/idle_share"]:
        lines.append(f"Ranks wait for the slowest of their step {_share(facts['epoch/idle_share'])} of the time")
    if "tokenizer/vocab_size" in facts:
        lines.append(
            f"Vocabulary: {facts['tokenizer/vocab_size']:,} tokens; {_share(facts['tokenizer/unknown_share'])} "
            "of held-out tokens are unknown"
        )
    if "audio/steps_per_second" in facts:
        lines.append(
            f"Audio: {facts['data/train_hours']:.3g} hours to train on; a second is "
            f"{facts['audio/steps_per_second']:,g} tokens"
        )
    for name, counts in lengths.items():
        lines += ["", f"Lengths of '{name}'", *_histogram(counts)]
    lines += ["", f"{'Strategy':<14}{'padding':>10}{'items cut':>12}{'tokens lost':>13}"]
    for name, shares in {**facts["strategies"], "as configured": facts}.items():
        padding, cut, lost = (
            _share(shares[f"padding/{key}"]) for key in ("share", "truncated_share", "lost_token_share")
        )
        lines.append(f"{name:<14}{padding:>10}{cut:>12}{lost:>13}")
    if facts["label_counts"]:
        lines += ["", "Label balance"]
        total = sum(facts["label_counts"].values()) if encoding.target.labels_words else facts["epoch/items"]
        for label, items in list(facts["label_counts"].items())[:30]:
            lines.append(f"  {excerpt(label, 24):<24}{items:>9,}{_share(items / total):>8}")
    lines += ["", "First items", *(f"  {encoding.target.format_item(item)}" for item in facts["items"])]
    if batch is not None:
        lines += _batch(batch, encoding.tokenizer)
    print(printable("\n".join(lines)))


def _feedback(facts: dict[str, Any]) -> list[str]:
    reasons = "; ".join(facts["feedback"])
    if facts["epoch/depends_on_training"]:
        return [
            f"  This epoch depends on training ({reasons}).",
            "  It is shown with no losses, scores, model or plateau.",
        ]
    return [f"  This epoch is as training will see it, but others depend on training ({reasons})."] if reasons else []


def _share(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def _histogram(counts: Counter[int]) -> list[str]:
    """Draw bins that double in width, since lengths have a long tail."""
    bins: Counter[int] = Counter()
    for length, items in counts.items():
        bins[length.bit_length()] += items
    return [
        f"  {2**n // 2:>7,} to {2**n - 1:<7,} {'#' * round(_BAR * bins[n] / max(bins.values())):<{_BAR}} {bins[n]:,}"
        for n in range(min(bins), max(bins) + 1)
    ]


def _batch(batch: Batch, tokenizer: Tokenizer) -> list[str]:
    lines = []
    for name, field in batch.fields.items():
        values, mask = np.asarray(field.values), np.asarray(field.mask)
        lines += ["", f"First batch, '{name}': shape {list(values.shape)}, {_share(1 - mask.mean())} padding (_)"]
        if values.dtype.kind != "i":  # audio has no tokens to show
            continue
        for ids, real in zip(values[:_BATCH_ROWS], mask, strict=False):
            tokens = [
                excerpt(tokenizer.decode([n]), 12) or "·" if is_real else "_"
                for n, is_real in zip(ids.tolist(), real, strict=True)
            ]
            if len(tokens) > 2 * _BATCH_STEPS:
                tokens[_BATCH_STEPS:-_BATCH_STEPS] = ["..."]
            lines.append(f"  {real.sum():>5} real | {' '.join(tokens)}")
    return lines + [f"  {name}: shape {list(values.shape)}" for name, values in batch.dense.items()]
