"""What search=halving saves and what it loses, in steps and validation scores, which no clock affects."""

from benchmarks.report import Line, Result, median, number
from benchmarks.sitting import Call, Sitting

_SPACE = [
    "optim.lr=tag(log,interval(3e-4,0.1))",
    "model.dropout=interval(0,0.6)",
    "optim.weight_decay=tag(log,interval(1e-4,0.3))",
]
# Small models on parts of the data, since each trial is also trained in full.
TASKS = {
    "banking77": "data=table data.text=text data.target=category data.limit=3000 data.val_size=0.33 model=bag",
    "snips": "data=tagging data.limit=1000 model.embedding=32 model.hidden=32",
    "listings": "experiment=listings data.limit=3000 data.val_size=0.33 model.embedding=16 padding.max_length=32",
}
SHARED = (
    "tokenizer=word trainer.max_epochs=9 trainer.check_val_every_n_epoch=3 padding.batch_size=64 "
    "baseline.linear=false logger=none trainer=cpu"
)


def halving(sitting: Sitting) -> Result:
    trials = sitting.size(27, 3)
    shared = [*SHARED.split(), *_SPACE, f"search.trials={trials}", *sitting.size([], ["trainer.max_steps=9"])]
    calls = {
        name: Call("ours.searching:search", {"overrides": [*task.split(), f"data.path={sitting.data / name}", *shared]})
        for name, task in TASKS.items()
    }
    samples, lines, against = sitting.in_turn(calls), [], "the same trials in full"
    for name, repeats in samples.items():
        steps = [number(median(repeats, key)) for key in ("steps", "steps_in_full")]
        shares = [each["steps"] / each["steps_in_full"] for each in repeats]
        lines.append(Line(f"a search on {name}: steps", against, steps[0], steps[1], shares, "of theirs", 0.4, 0.2))
        scores = [f"{median(repeats, key):.4f}" for key in ("found", "best")]
        losses = [abs(each["best"] - each["found"]) for each in repeats]
        lines.append(Line(f"its best {repeats[0]['metric']}", against, scores[0], scores[1], losses, "worse", 0.005))
    note = f"{trials} trials of 9 epochs over the learning rate, dropout and weight decay, without confirming runs."
    return Result(lines, note, samples)
