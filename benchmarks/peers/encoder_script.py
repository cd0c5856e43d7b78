"""Fine-tuning an encoder on the comments with the Trainer, with its defaults or tuned."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers

from benchmarks.meter import metered
from benchmarks.peers.batches import feed_the_meter, in_order, typical_batches
from benchmarks.peers.comments import LABELS
from benchmarks.peers.trainer_script import mean_auc


def train(
    repeat: int,
    folder: Path,
    name: str,
    device: str,
    max_length: int,
    batch_size: int,
    grouped: bool = False,
    bf16: bool = False,
    steps: int | None = None,
) -> dict[str, float]:
    """Train an epoch and validate, or time only `steps` typical batches of that epoch."""
    transformers.set_seed(repeat)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(batch: dict[str, list]) -> dict[str, Any]:
        labels = [list(map(float, row)) for row in zip(*(batch[label] for label in LABELS), strict=True)]
        return {**tokenizer(batch["comment_text"], truncation=True, max_length=max_length), "labels": labels}

    files = {split: str(folder / f"{split}.csv") for split in ("train", "validation")}
    splits = datasets.load_dataset("csv", data_files=files, keep_default_na=False)
    splits = splits.map(encode, batched=True, remove_columns=splits["train"].column_names)
    rows, sampling = splits["train"], "group_by_length" if grouped else "random"
    if steps:
        lengths = np.array(list(map(len, rows[:]["input_ids"])))
        batches, _ = typical_batches(lengths, batch_size, steps, np.random.default_rng(repeat), grouped)
        rows, sampling = in_order(rows, batches), "sequential"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=len(LABELS), problem_type="multi_label_classification"
    )
    feed_the_meter(model)
    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=1,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy=sampling,
            save_strategy="no",
            report_to="none",
            use_cpu=device == "cpu",
            bf16=bf16,
            seed=repeat,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, processing_class=tokenizer, compute_metrics=mean_auc
        )
        with metered() as meter:
            trainer.train()
        if steps:
            return meter.sample()
        scores = trainer.evaluate(splits["validation"])
    return meter.sample() | {"auc": scores["eval_auc"], "loss": scores["eval_loss"]}
