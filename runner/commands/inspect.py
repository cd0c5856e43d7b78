"""`python -m runner inspect`: what the model would be fed in an epoch, made by the pipeline that training uses."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from runner.commands.flags import Flags, count
from runner.commands.inspect_view import show
from runner.config.compose import compose
from runner.config.overrides import quote_overrides
from runner.data.batch import Batch
from runner.data.epoch import Slot, Window, steps_from
from runner.data.items import Tokens
from runner.data.padding import Bucketed, Fixed, Longest, Packed, Padding
from runner.data.padding.steps import count_positions, padding_shares, plan_steps
from runner.data.seeds import Purpose, generator
from runner.errors import UsageError, require
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec
from runner.runs.folder import to_json
from runner.training.experiment import Prepared

_STRATEGIES = {"fixed": Fixed, "longest": Longest, "bucketed": Bucketed, "packed": Packed}


@dataclass
class Survey:
    items: list[Any] = field(default_factory=list)
    batch: Batch | None = None
    steps: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    by_strategy: dict[str, Counter[str]] = field(default_factory=dict)
    lengths: dict[str, Counter[int]] = field(default_factory=dict)
    labels: Counter[str] = field(default_factory=Counter)
    report: dict[str, float] = field(default_factory=dict)


def main(arguments: list[str]) -> int:
    parser = Flags("inspect", "Show what the model would be fed, without training.")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_argument("--epoch", type=count, default=0, metavar="N", help="counted from 0")
    parser.add_argument("--rows", type=count, default=5, metavar="K", help="how many rows and items to show")
    flags = parser.read(arguments)
    composed = compose(quote_overrides(flags.overrides, sweep=False))
    spec, corpus = OpenData().open(RunSpec.build(composed))
    with Prepared(spec.experiment, corpus) as prepared:
        survey, speech = _survey(prepared, flags.epoch, flags.rows), prepared.encoding.speech
        facts = {
            **prepared.corpus.facts(),
            **padding_shares(survey.counts),
            "task": corpus.task,
            "labels": list(corpus.labels),
            "epoch": flags.epoch,
            "epoch/items": survey.counts["items"],
            "epoch/tokens": survey.counts["real_tokens"],
            "epoch/steps": survey.steps,
            **survey.report,
            "label_counts": {label: survey.labels[label] for label in corpus.labels} if survey.labels else {},
            "strategies": {name: padding_shares(counts) for name, counts in survey.by_strategy.items()},
            **_tokenizer_facts(prepared),
            **({"audio/steps_per_second": speech.features.steps_per_second} if speech else {}),
            "rows": corpus.head.select(corpus.columns.used).slice(0, flags.rows).to_pylist(),
            "items": survey.items[: flags.rows],
        }
        if flags.json:
            print(to_json(facts))
        else:
            batch = survey.batch
            if batch is not None and batch.position.step.window.stage.batch_transforms:
                batch = prepared.pipeline.transform_batch(batch.tensors())
            show(facts, survey.lengths, batch, prepared.encoding.tokenizer)
    return 0


def _survey(prepared: Prepared, epoch: int, items_wanted: int) -> Survey:
    pipeline, survey, latest = prepared.pipeline, Survey(), None
    pipeline.epochs = epoch + 1
    start = pipeline.start_of(epoch)
    columns = prepared.corpus.columns
    speech = prepared.encoding.speech
    shown = columns.audio + columns.target if speech else columns.text or columns.inputs
    for step in steps_from(start, pipeline.windows(start)):
        window = step.window
        survey.steps += 1
        survey.counts += step.counts()
        survey.report |= step.report
        survey.batch = survey.batch or pipeline.pad(Slot(step, 0))
        for plan in step.batches:
            if plan.weight and len(survey.items) < items_wanted:
                rows = window.table.select(shown).take(window.items.rows[plan.items]).to_pylist()
                if speech:
                    rows = [row | {shown[1]: speech.normalizer(row[shown[1]])} for row in rows]
                survey.items += [row[shown[0]] if len(shown) == 1 else row for row in rows]
        if window is not latest:
            _add_window(survey, prepared, latest := window)
    require(survey.steps, f"The data runs out before epoch {epoch}.")
    return survey


def _add_window(survey: Survey, prepared: Prepared, window: Window) -> None:
    for name, column in window.items.sequences.items():
        survey.lengths.setdefault(name, Counter()).update(column.lengths.tolist())
    target = prepared.encoding.target
    if target.rates:
        truth = target.truth(window.table)
        positives = np.bincount(truth, minlength=len(target.labels)) if target.named_classes else truth.sum(axis=0)
        survey.labels.update(dict(zip(target.labels, map(int, positives), strict=True)))
    own = window.stage.padding
    for name, strategy in _STRATEGIES.items():
        try:
            shared = {each.name: getattr(own, each.name) for each in fields(Padding)}
            padding = own if type(own) is strategy else prepared.encoding.fit_padding(strategy(**shared))
        except UsageError:  # it cannot apply to this data
            continue
        rng = generator(prepared.experiment.seed, Purpose.PLAN, window.epoch, window.index)
        batches = [step[0] for step in plan_steps(padding, window.lengths, 1, rng)]
        survey.by_strategy.setdefault(name, Counter()).update(count_positions(batches, window.lengths, padding))


def _tokenizer_facts(prepared: Prepared) -> dict[str, Any]:
    """The unknown share is of held-out rows: on training rows, the vocabulary would flatter itself."""
    tokenizer = prepared.encoding.tokenizer
    held_out = prepared.plain_val if len(prepared.corpus.val) else prepared.test
    sequences = [held_out.items.target] if prepared.encoding.speech else [*held_out.items.sequences.values()]
    columns = [each for each in sequences if isinstance(each, Tokens)]
    if not columns:
        return {}
    ids = np.concatenate([column.gather(column.lengths, "head") for column in columns])
    unknown_share = float((ids == tokenizer.unknown_id).mean()) if len(ids) else None
    return {"tokenizer/vocab_size": tokenizer.size, "tokenizer/unknown_share": unknown_share}
