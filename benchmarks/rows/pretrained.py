"""Fine-tuning pretrained models, and predicting with one. These rows run on a GPU if there is one."""

import dataclasses
from typing import Any

import numpy as np
from pyarrow import csv

from benchmarks import inputs
from benchmarks.report import Line, Result, Samples, column, median, number, phase_table, speedup
from benchmarks.rows.settings import GPT2, MINILM
from benchmarks.sitting import Call, Sitting

_RATE = "tokens/s"
_PADDED = "the Trainer, padding to the longest"
_COMMENT_LENGTH, _COMMENTS_A_BATCH, _ANSWERS_A_BATCH = 128, 32, 8


def _pretrained(sitting: Sitting, name: str) -> list[str]:
    return ["model=pretrained", f"model.name={name}", f"trainer.accelerator={sitting.device}", "trainer.max_epochs=1"]


def _precision(sitting: Sitting) -> str:
    return "" if sitting.bf16 else " This device has no bf16, so all sides run in float32."


def _padding(samples: Samples) -> str:
    return "Share of padding: " + ", ".join(f"{name} {median(samples[name], 'padding'):.1%}" for name in samples) + "."


def _comments(sitting: Sitting, rows: int, held_out: int) -> tuple[list[str], dict[str, Any]]:
    """Return the product's overrides, and the Trainer script's arguments."""
    folder, _ = inputs.comments(sitting, rows, held_out)
    length, size = sitting.size((_COMMENT_LENGTH, _COMMENTS_A_BATCH), (16, 4))
    ours = ["data=toxic", f"data.path={folder}", *_pretrained(sitting, MINILM), "baseline.linear=false"]
    ours += [f"padding.max_length={length}", f"padding.batch_size={size}"]
    return ours, {"folder": folder, "name": MINILM, "device": sitting.device, "max_length": length, "batch_size": size}


def encoder(sitting: Sitting) -> Result:
    rows, held_out = sitting.size((1600, 512), (16, 64))
    ours, theirs = _comments(sitting, rows, held_out)
    steps = 3 if sitting.short else None
    samples = sitting.in_turn(
        {
            "ours": Call("ours.training:train", {"overrides": ours}),
            "tuned": Call("peers.encoder_script:train", {**theirs, "grouped": True, "bf16": sitting.bf16}),
            "defaults": Call("peers.encoder_script:train", {**theirs, "steps": steps}),
        }
    )
    lines = []
    for name, against, must, aim in (
        ("defaults", "the Trainer's defaults", 3.5, 5),
        ("tuned", "the Trainer, tuned", 1.1, 1.5),
    ):
        line = speedup("fine-tuning MiniLM on comments", against, samples["ours"], samples[name], must, aim, _RATE)
        if "auc" in samples[name][0]:
            (loss, auc), (their_loss, their_auc) = (
                (median(samples[side], "loss"), median(samples[side], "auc")) for side in ("ours", name)
            )
            line.qualifies = loss <= their_loss and auc >= their_auc
            line.ours += f", loss {loss:.4f}, AUC {auc:.4f}"
            line.theirs += f", loss {their_loss:.4f}, AUC {their_auc:.4f}"
        lines.append(line)
    note = f"an epoch of {rows:,} comments, scored on {held_out} validation rows. {_padding(samples)}"
    note += f" Of the Trainer's defaults, {steps} typical steps are timed, with no score." * bool(steps)
    return Result(lines, note + _precision(sitting), samples)


def _answers(sitting: Sitting) -> tuple[list[str], dict[str, Any]]:
    folder, size = inputs.sums(sitting, 128), sitting.size(_ANSWERS_A_BATCH, 1)
    ours = ["data=seq2seq", f"data.path={folder}", "data.text=question", "data.target=answer", "generate.rows=0"]
    ours += [*_pretrained(sitting, GPT2), f"padding.batch_size={size}"]
    return ours, {"folder": folder, "batch_size": size}


def answers(sitting: Sitting) -> Result:
    ours, rows = _answers(sitting)
    steps = sitting.size(15, 1, short=2)
    shared = {"name": GPT2, "device": sitting.device, "steps": steps, "bf16": sitting.bf16}
    samples = sitting.in_turn(
        {
            "bare": Call("peers.answers_scripts:bare_loop", {"overrides": ours, **shared}),
            "ours": Call("ours.training:train", {"overrides": ours, "steps": steps}),
            "tuned": Call("peers.answers_scripts:with_trl", {**rows, **shared, "tuned": True}),
            "defaults": Call("peers.answers_scripts:with_trl", {**rows, **shared, "tuned": False}),
        }
    )
    work = "fine-tuning distilgpt2 on answers"
    lines = [
        speedup(work, "TRL's defaults", samples["ours"], samples["defaults"], None, None, _RATE),
        speedup(work, "TRL, tuned", samples["ours"], samples["tuned"], 2, 3, _RATE),
        speedup(work, "the bare loop", samples["ours"], samples["bare"], 0.95, 1.2, _RATE),
    ]
    note = f"{steps} steps of an epoch of 128 GSM8K answers, in batches of {rows['batch_size']}. {_padding(samples)}"
    return Result(lines, note + _precision(sitting), samples)


def pairs(sitting: Sitting) -> Result:
    folder, (size, steps) = sitting.data / "key_points", sitting.size((64, 30), (4, 1), short=(64, 6))
    ours = ["data=pairs", f"data.path={folder}", "data.text=argument", "data.target=key_point"]
    ours += [*_pretrained(sitting, MINILM), f"padding.batch_size={size}", *["data.limit=16"] * sitting.quick]
    theirs = {"file": folder / "train.csv", "name": MINILM, "device": sitting.device, "batch_size": size}
    samples = sitting.in_turn(
        {
            "ours": Call("ours.training:train", {"overrides": ours, "steps": steps}),
            "tuned": Call("peers.sentence_script:train", {**theirs, "steps": steps, "bf16": sitting.bf16}),
        }
    )
    work, against = "fine-tuning MiniLM on pairs", "the trainer of `sentence-transformers`, tuned"
    note = f"{steps} steps of {size} random pairs. Only the queries' tokens are counted.{_precision(sitting)}"
    return Result([speedup(work, against, samples["ours"], samples["tuned"], 1.1, None, _RATE)], note, samples)


def _web(sitting: Sitting, size: int, length: int) -> list[str]:
    return [
        *("data=web_mix", f"data.sources.c4.path={sitting.data / 'c4' / 'c4_en_sample.jsonl'}"),
        *(f"data.sources.wikitext.path={sitting.data / 'wikitext2'}", "data.epoch_rows=1000", "data.eval_rows=1"),
        *(*_pretrained(sitting, GPT2), "padding=packed", f"padding.max_length={length}", f"padding.batch_size={size}"),
    ]


def _language_models(sitting: Sitting, size: int, length: int, steps: int) -> Samples:
    ours = _web(sitting, size, length)
    theirs = {"name": GPT2, "device": sitting.device, "max_length": length, "batch_size": size, "steps": steps}
    theirs |= {"documents": inputs.web_documents(sitting, ours), "bf16": sitting.bf16}
    return sitting.in_turn(
        {
            "ours": Call("ours.training:train", {"overrides": ours, "steps": steps}),
            "trainer": Call("peers.finetuning_script:train", theirs),
        }
    )


def finetuning(sitting: Sitting) -> Result:
    size, steps = sitting.size((16, 40) if sitting.device == "cuda" else (4, 3), (2, 1))
    length = sitting.size(256, 32)
    samples = _language_models(sitting, size, length, steps)
    work = "fine-tuning distilgpt2 on the web mixture, packed"
    note = (
        f"{steps} steps of {size} rows of at most {length} tokens. {_padding(samples)} Over a whole epoch the "
        f"Trainer's is {median(samples['trainer'], 'epoch_padding'):.1%}.{_precision(sitting)}"
    )
    return Result([speedup(work, _PADDED, samples["ours"], samples["trainer"], 1.5, 2, _RATE)], note, samples)


def memory(sitting: Sitting) -> Result:
    """One repeat only, since a process's peak never falls again."""
    size, length = sitting.size((32, 256), (2, 32))
    samples = _language_models(dataclasses.replace(sitting, repeats=1), size, length, 1)
    ours, theirs = (median(samples[name], "gigabytes") for name in ("ours", "trainer"))
    work = f"peak memory of packed distilgpt2 at {size * length:,} tokens a batch"
    line = Line(work, _PADDED, f"{number(ours)} GB", f"{number(theirs)} GB", [ours / theirs], "of theirs", 0.6, 0.4)
    where = "torch allocated on the GPU" if sitting.device == "cuda" else "the process held"
    note = f"the most that {where}, up to the end of the second step of {size} rows; one repeat.{_precision(sitting)}"
    return Result([line], note, samples)


def predicting(sitting: Sitting) -> Result:
    rows = sitting.size(5000, 16, short=640)
    file = inputs.comments(sitting, rows)[0] / "train.csv"
    overrides, settings = _comments(sitting, 32, 32)
    run, export = sitting.scratch / "predict-run", sitting.scratch / "predict-export"
    making = {"overrides": [*overrides, "logger=none"], "run": run, "export": export}
    dataclasses.replace(sitting, repeats=1).in_turn({"model": Call("ours.predicting:write_model", making)})
    outs = {name: sitting.scratch / f"predicted-{name}.csv" for name in ("ours", "pipeline")}
    shared = {"file": file, "device": sitting.device}
    theirs = {"model": export, "out": outs["pipeline"], "max_length": settings["max_length"], **shared}
    samples = sitting.in_turn(
        {
            "ours": Call("ours.predicting:predict", {"run": run, "out": outs["ours"], **shared}),
            "pipeline": Call("peers.pipeline_script:predict", theirs),
        }
    )
    found, expected = (csv.read_csv(out) for out in outs.values())
    gap = max(np.abs(found[label].to_numpy() - expected[label].to_numpy()).max() for label in expected.column_names)
    work, against = f"`predict` on {rows:,} comments with MiniLM", "`pipeline`, in batches of 32"
    line = speedup(work, against, samples["ours"], samples["pipeline"], 2, 4)
    line.qualifies = bool(gap < (0.02 if sitting.device == "cuda" else 1e-4))  # ours is in bf16 on a GPU
    note = (
        f"from loading the model to the written file, without imports, at {settings['max_length']} tokens at most. "
        f"The probabilities differ by {gap:.1g} at most."
    )
    return Result([line], note, samples)


def operators(sitting: Sitting) -> Result:
    steps = {"MiniLM on comments": sitting.size(6, 1), "packed distilgpt2": sitting.size(2, 1)}
    runs = [_comments(sitting, sitting.size(1600, 16), 32)[0], _web(sitting, *sitting.size((4, 256), (2, 32)))]
    samples = sitting.in_turn(
        {
            name: Call("ours.operators:profile", {"overrides": overrides, "steps": steps[name]})
            for name, overrides in zip(steps, runs, strict=True)
        }
    )
    tables = [phase_table(f"a step of {name}", samples[name]) for name in steps]
    counts = " and ".join(str(column(samples[name], "steps")[0]) for name in steps)
    return Result([], f"{counts} steps of the runs of `encoder` and `finetuning`.", samples, "\n\n".join(tables))
