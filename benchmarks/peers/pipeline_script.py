"""Predicting with `transformers.pipeline`, from a CSV file to a CSV file."""

import csv
from pathlib import Path

from transformers import pipeline

from benchmarks.clock import now
from benchmarks.peers.comments import LABELS


def predict(repeat: int, model: Path, file: Path, out: Path, device: str, max_length: int) -> dict[str, float]:
    pipeline("text-classification", str(model), device=device)("A first call imports the model's code.")
    started = now()
    classify = pipeline("text-classification", str(model), device=device, top_k=None)
    with file.open(newline="", encoding="utf-8") as source:
        texts = [row["comment_text"] for row in csv.DictReader(source)]
    answers = classify(texts, batch_size=32, truncation=True, max_length=max_length)
    with out.open("w", newline="", encoding="utf-8") as target:
        writer = csv.DictWriter(target, LABELS)
        writer.writeheader()
        writer.writerows({entry["label"]: entry["score"] for entry in answer} for answer in answers)
    return {"seconds": now() - started}
