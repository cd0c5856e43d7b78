"""The Hugging Face Trainer, grouping by length.

As a script, one whole run: python -m benchmarks.peers.trainer_script DATA OUTPUT DEVICE SEED LEARNING_RATE
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from sklearn.metrics import roc_auc_score

from benchmarks.meter import metered
from benchmarks.peers import comments


def mean_auc(predicted: Any) -> dict[str, float]:
    """Over the labels that have both classes, as the product does it."""
    pairs = zip(predicted.label_ids.T, predicted.predictions.T, strict=True)
    return {"auc": float(np.mean([roc_auc_score(truth, logits) for truth, logits in pairs if 0 < truth.mean() < 1]))}


def make_trainer(folder: Path, output: str, device: str, seed: int, min_count: int, rate: float) -> tuple[Any, Any]:
    transformers.set_seed(seed)
    splits, tokenizer = comments.load(folder, min_count, padding=False)
    arguments = transformers.TrainingArguments(
        output,
        num_train_epochs=1,
        per_device_train_batch_size=comments.BATCH_SIZE,
        per_device_eval_batch_size=comments.BATCH_SIZE,
        train_sampling_strategy="group_by_length",
        learning_rate=rate,
        weight_decay=comments.WEIGHT_DECAY,
        warmup_steps=comments.WARMUP,
        logging_steps=50,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,  # the sampler would otherwise read every row to learn its length
        use_cpu=device == "cpu",
        bf16=device == "cuda",
        seed=seed,
    )
    pad = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(
        comments.BiGru.for_rows(splits["train"], tokenizer),
        arguments,
        data_collator=lambda rows: {key: value for key, value in pad(rows).items() if key != "length"},
        train_dataset=splits["train"],
        compute_metrics=mean_auc,
    )
    return trainer, splits


def train(repeat: int, folder: Path, device: str, min_count: int, validate: bool = False) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output:
        trainer, splits = make_trainer(folder, output, device, repeat, min_count, comments.LEARNING_RATE)
        with metered() as meter:
            trainer.train()
        return meter.sample() | ({"auc": trainer.evaluate(splits["validation"])["eval_auc"]} if validate else {})


def main(folder: str, output: str, device: str, seed: str, rate: str) -> None:
    trainer, splits = make_trainer(Path(folder), output, device, int(seed), 2, float(rate))
    trainer.train()
    trainer.save_metrics("validation", trainer.evaluate(splits["validation"]))
    trainer.save_metrics("test", trainer.predict(splits["test"]).metrics)
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
