"""The usual Lightning script: `datasets.map`, every row padded to one length, shuffled batches."""

import tempfile
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
import torch

from benchmarks.meter import metered
from benchmarks.peers import comments


class Classifier(lightning.LightningModule):
    def __init__(self, model: comments.BiGru, fused: bool | None) -> None:
        super().__init__()
        self.model, self.fused = model, fused

    def training_step(self, batch: dict[str, torch.Tensor], index: int) -> torch.Tensor:
        loss = self.model(**batch)["loss"]
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(
            self.parameters(), comments.LEARNING_RATE, weight_decay=comments.WEIGHT_DECAY, fused=self.fused
        )


def train(repeat: int, folder: Path, device: str, min_count: int, steps: int, fused: bool | None) -> dict[str, float]:
    """`fused` is None in the usual script: torch's default."""
    lightning.seed_everything(repeat)
    splits, tokenizer = comments.load(folder, min_count, padding="max_length")
    rows = splits["train"].remove_columns("length").with_format("torch")
    loader = torch.utils.data.DataLoader(rows, comments.BATCH_SIZE, shuffle=True, pin_memory=device == "cuda")
    module = Classifier(comments.BiGru.for_rows(splits["train"], tokenizer), fused)
    with tempfile.TemporaryDirectory() as output, metered(steps) as meter:
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            precision="bf16-mixed" if device == "cuda" else "32-true",
            max_epochs=1,
            gradient_clip_val=1.0,
            default_root_dir=output,
        )
        trainer.fit(module, loader)
    return meter.sample()
