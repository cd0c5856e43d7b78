"""Tokenizing with `datasets.map`, and batches from its rows.

The `tokenizers` library is called directly, which is faster than through `transformers`.
"""

from pathlib import Path

import datasets
import pyarrow.compute as pc
import tokenizers
import torch
import transformers

from benchmarks.clock import now
from benchmarks.peers import comments


def _texts(folder: Path) -> datasets.Dataset:
    rows = datasets.Dataset.from_csv(str(folder / "train.csv"), keep_in_memory=True, keep_default_na=False)
    return rows.select_columns("comment_text")


def _encode(rows: datasets.Dataset, tokenizer: tokenizers.Tokenizer, processes: int | None) -> datasets.Dataset:
    def encode(texts: list[str]) -> dict[str, list[list[int]]]:
        return {"input_ids": [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]}

    return rows.map(
        encode,
        input_columns="comment_text",
        remove_columns="comment_text",
        batched=True,
        num_proc=processes,
        keep_in_memory=True,
        new_fingerprint="unused",  # hashing the tokenizer is no part of the work
    )


def tokenize(repeat: int, folder: Path, name: str | None, processes: int | None) -> dict[str, float]:
    """With the pretrained tokenizer `name`, or with words that are fitted first. Without `processes`, on threads."""
    rows = _texts(folder)
    pretrained = name and transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    started = now()
    encoded = _encode(rows, pretrained or comments.fit_words(rows, min_count=2), processes)
    return {"seconds": now() - started, "tokens": len(pc.list_flatten(encoded.data["input_ids"]))}


def make_batches(repeat: int, folder: Path) -> dict[str, float]:
    splits, tokenizer = comments.load(folder, min_count=2, padding=False)
    rows, collator = splits["train"].remove_columns("length"), transformers.DataCollatorWithPadding(tokenizer)
    started = now()
    loader = torch.utils.data.DataLoader(rows, comments.BATCH_SIZE, shuffle=True, collate_fn=collator)
    count = sum(len(batch["labels"]) for batch in loader)
    return {"rate": count / (now() - started)}
