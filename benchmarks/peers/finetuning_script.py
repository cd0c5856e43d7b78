"""Fine-tuning a causal model with the Trainer: documents cut into pieces, random batches padded to their longest."""

import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers

from benchmarks.meter import feed, metered


def typical_batches(lengths: np.ndarray, size: int, count: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """`count` batches of a shuffled epoch, at even quantiles of their real tokens, and the epoch's share of padding.

    A few batches taken at random could hold half or twice the epoch's padding.
    """
    batches = rng.permutation(len(lengths))[: len(lengths) // size * size].reshape(-1, size)
    tokens, positions = lengths[batches].sum(axis=1), size * lengths[batches].max(axis=1)
    places = ((np.arange(count) + 0.5) / count * len(batches)).astype(int)
    return batches[np.argsort(tokens)[places]], float(1 - tokens.sum() / positions.sum())


def train(
    repeat: int, documents: Path, name: str, device: str, max_length: int, batch_size: int, steps: int
) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def cut(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        whole = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["text"])["input_ids"]]
        return {"input_ids": [ids[at : at + max_length] for ids in whole for at in range(0, len(ids), max_length)]}

    pieces = datasets.Dataset.from_parquet(str(documents)).map(cut, batched=True, remove_columns="text")
    lengths = np.array(list(map(len, pieces[:]["input_ids"])))
    batches, epoch_padding = typical_batches(lengths, batch_size, steps, np.random.default_rng(repeat))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)

    def watch(module: Any, positional: Any, named: dict[str, Any]) -> None:
        feed(named["attention_mask"])

    model.register_forward_pre_hook(watch, with_kwargs=True)
    with tempfile.TemporaryDirectory() as output, metered(1 + steps) as meter:
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="sequential",
            weight_decay=0.01,
            save_strategy="no",
            report_to="none",
            use_cpu=device == "cpu",
            bf16=device == "cuda",
            seed=repeat,
        )
        rows = pieces.select([*batches[0], *batches.ravel()])  # the first step is not timed
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows).train()
    return {**meter.sample(), "epoch_padding": epoch_padding}
