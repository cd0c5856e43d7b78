"""What the Lightning script and the Trainer script share: the comments as a tokenized data set, and a Bi-GRU."""

from pathlib import Path
from typing import Any

import datasets
import tokenizers
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedTokenizerFast

from benchmarks.meter import feed

LABELS = ["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"]
VOCABULARY, MAX_LENGTH, BATCH_SIZE = 30_000, 200, 64
LEARNING_RATE, WEIGHT_DECAY, WARMUP, DROPOUT = 8e-3, 0.01, 0.1, 0.5


def fit_words(rows: datasets.Dataset, min_count: int) -> tokenizers.Tokenizer:
    """Nearly the product's rule: runs of letters and digits, and each punctuation mark by itself."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
    words.normalizer = tokenizers.normalizers.Lowercase()
    words.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.WordLevelTrainer(
        vocab_size=VOCABULARY, min_frequency=min_count, special_tokens=["<pad>", "<unk>"], show_progress=False
    )
    words.train_from_iterator((batch["comment_text"] for batch in rows.iter(1000)), trainer)
    return words


def load(folder: Path, min_count: int, padding: str | bool) -> tuple[datasets.DatasetDict, PreTrainedTokenizerFast]:
    files = {path.stem: str(path) for path in folder.glob("*.csv")}
    splits = datasets.load_dataset("csv", data_files=files, keep_default_na=False)
    words = fit_words(splits["train"], min_count)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
    )

    def encode(batch: dict[str, list]) -> dict[str, Any]:
        encoded = tokenizer(batch["comment_text"], truncation=True, max_length=MAX_LENGTH, padding=padding)
        labels = [list(map(float, row)) for row in zip(*(batch[name] for name in LABELS), strict=True)]
        return {**encoded, "labels": labels, "length": list(map(sum, encoded["attention_mask"]))}

    return splits.map(encode, batched=True, remove_columns=splits["train"].column_names), tokenizer


class BiGru(nn.Module):
    """The product's sizes, dropout and initial weights. Padding is left out of the pooling but, as is usual and
    cheaper, not hidden from the backward direction."""

    def __init__(self, vocabulary: int, rates: Tensor) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 128)
        self.gru = nn.GRU(128, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(256, len(LABELS))
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.head.bias.data = rates.clamp(1e-4, 1 - 1e-4).logit()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        feed(attention_mask)
        vectors = self.embedding(input_ids)
        vectors = vectors * functional.dropout(torch.ones_like(vectors[:, :1]), DROPOUT, self.training)
        hidden, real = self.gru(vectors)[0], attention_mask[..., None].bool()
        mean = (hidden * real).sum(1) / real.sum(1).clamp(min=1)
        most = hidden.masked_fill(~real, -1).max(1).values
        logits = self.head(functional.dropout(torch.cat([mean, most], dim=1), DROPOUT / 2, self.training))
        return {"loss": functional.binary_cross_entropy_with_logits(logits, labels), "logits": logits}

    @classmethod
    def for_rows(cls, rows: datasets.Dataset, tokenizer: PreTrainedTokenizerFast) -> "BiGru":
        return cls(len(tokenizer), torch.tensor(rows.select_columns("labels")[:]["labels"]).mean(0))
