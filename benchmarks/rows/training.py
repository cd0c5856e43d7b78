"""Real tokens a second over training steps. These rows run on a GPU if there is one."""

from benchmarks import inputs
from benchmarks.report import Result, column, median, phase_table, speedup
from benchmarks.rows.settings import BEST, SAME, shipped, toxic
from benchmarks.sitting import Call, Sitting

_RATE = "tokens/s"
_TRAINER = "the Trainer, grouped by length"


def same_settings(sitting: Sitting) -> Result:
    # 12,800 rows are four whole groups of the Trainer's sampler, and with min_count=1 they fill the vocabulary.
    folder, rows = inputs.comments(sitting, sitting.size(12_800, 320))
    ours = {"overrides": [*toxic(folder, sitting.device, min_count=1), *SAME]}
    theirs = {"folder": folder, "device": sitting.device, "min_count": 1}
    steps = sitting.size(24, 2)
    samples = sitting.in_turn(
        {
            "bare": Call("ours.training:bare_loop", ours),
            "ours": Call("ours.training:train", ours),
            "trainer": Call("peers.trainer_script:train", theirs),
            "lightning": Call("peers.lightning_script:train", {**theirs, "steps": 1 + steps, "fused": None}),
            "fused": Call("peers.lightning_script:train", {**theirs, "steps": 1 + steps, "fused": True}),
        }
    )
    if sitting.device == "cpu" and column(samples["ours"], "weights") != column(samples["bare"], "weights"):
        raise RuntimeError("The bare loop no longer ends with the product's weights.")
    work = "training, same settings"
    lines = [  # each must is the ratio of release 1
        speedup(work, "the usual Lightning script", samples["ours"], samples["lightning"], 3.13, 4, _RATE),
        speedup(work, "that script with fused AdamW", samples["ours"], samples["fused"], 2.74, None, _RATE),
        speedup(work, _TRAINER, samples["ours"], samples["trainer"], 1.12, None, _RATE),
        speedup(work, "the bare loop", samples["ours"], samples["bare"], 0.983, None, _RATE),
    ]
    shares = ", ".join(f"{name} {median(samples[name], 'padding'):.1%}" for name in ("ours", "trainer", "lightning"))
    note = f"an epoch of {rows:,} comments; {steps} steps of the Lightning script. Share of padding: {shares}."
    return Result(lines, note, samples)


def best_settings(sitting: Sitting) -> Result:
    folder, rows = inputs.comments(sitting, sitting.size(None, 640), sitting.size(None, 256))
    theirs = {"folder": folder, "device": sitting.device, "min_count": 2, "validate": True}
    samples = sitting.in_turn(
        {
            "ours": Call("ours.training:train", {"overrides": [*toxic(folder, sitting.device), *BEST]}),
            "default": Call("ours.training:train", {"overrides": shipped(folder, sitting.device)}),
            "trainer": Call("peers.trainer_script:train", theirs),
        }
    )
    lines, their_auc = [], median(samples["trainer"], "auc")
    for name, what, must, aim in (("ours", "our best settings", 1.3, 2), ("default", "the default model", 1, 2.5)):
        work, auc = f"training, {what} at no worse validation AUC", median(samples[name], "auc")
        line = speedup(work, _TRAINER, samples[name], samples["trainer"], must, aim, _RATE)
        line.qualifies = auc >= their_auc
        line.ours += f", AUC {auc:.4f}"
        line.theirs += f", AUC {their_auc:.4f}"
        lines.append(line)
    aucs = "; ".join(f"{name} {', '.join(f'{each:.4f}' for each in column(samples[name], 'auc'))}" for name in samples)
    return Result(lines, f"an epoch of {rows:,} comments. Best: `{' '.join(BEST)}`. AUC by seed: {aucs}.", samples)


def redrawn_smiles(sitting: Sitting) -> Result:
    rows, epochs, threads = sitting.size(600, 100), sitting.size(3, 2), max(1, sitting.threads - 1)
    overrides = [
        *("data=smiles", f"data.path={inputs.molecules(sitting, rows)}", f"trainer.max_epochs={epochs}"),
        *("data.val_size=0.02", "data.test_size=0.02", "samples.count=0", "refresh.workers=1"),
        f"trainer.accelerator={sitting.device}",
    ]
    samples = sitting.in_turn(
        {
            name: Call("ours.training:train", {"overrides": [*overrides, f"refresh.every_n_epochs={every}"]}, threads)
            for name, every in (("redrawn", 1), ("once", 0))
        }
    )
    work, against = "SMILES redrawn every epoch, with a core to spare", "the same run on data redrawn once"
    note = f"{epochs} epochs of {rows:,} molecules; threads that train: {threads}, beside one worker process."
    return Result([speedup(work, against, samples["redrawn"], samples["once"], 0.9, 1, _RATE)], note, samples)


def profile(sitting: Sitting) -> Result:
    folder, rows = inputs.comments(sitting, sitting.size(12_800, 320))
    overrides, steps = shipped(folder, sitting.device), sitting.size(50, 3)
    samples = sitting.in_turn({"ours": Call("ours.phases:profile", {"overrides": overrides, "steps": steps})})
    return Result(
        [],
        f"{steps} steps of the default model on {rows:,} comments.",
        samples,
        phase_table("where a step's time goes", samples["ours"]),
    )
