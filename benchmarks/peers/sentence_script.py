"""Training an encoder on pairs with the trainer of `sentence-transformers` and its in-batch loss."""

import tempfile
from pathlib import Path

import datasets
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.meter import feed, metered


def train(repeat: int, file: Path, name: str, device: str, batch_size: int, steps: int, bf16: bool) -> dict[str, float]:
    rows = datasets.Dataset.from_csv(str(file), keep_default_na=False).select_columns(["argument", "key_point"])
    model = SentenceTransformer(name, device=device)
    loss = MultipleNegativesRankingLoss(model)
    loss.register_forward_pre_hook(lambda module, given: feed(given[0][0]["attention_mask"]))
    with tempfile.TemporaryDirectory() as output, metered(1 + steps) as meter:
        arguments = SentenceTransformerTrainingArguments(
            output,
            per_device_train_batch_size=batch_size,
            weight_decay=0.01,
            save_strategy="no",
            report_to="none",
            use_cpu=device == "cpu",
            bf16=bf16,
            seed=repeat,
        )
        SentenceTransformerTrainer(model, arguments, train_dataset=rows, loss=loss).train()
    return meter.sample()
