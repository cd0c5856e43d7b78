"""Fine-tuning a causal model with the Trainer: documents cut into pieces, random batches padded to their longest."""

import tempfile
from pathlib import Path

import datasets
import numpy as np
import transformers

from benchmarks.meter import metered, peak_gigabytes
from benchmarks.peers.batches import feed_the_meter, in_order, typical_batches


def train(
    repeat: int, documents: Path, name: str, device: str, max_length: int, batch_size: int, steps: int, bf16: bool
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

    feed_the_meter(model)
    with tempfile.TemporaryDirectory() as output, metered(1 + steps) as meter:
        arguments = transformers.TrainingArguments(
            output,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="sequential",
            weight_decay=0.01,
            save_strategy="no",
            report_to="none",
            use_cpu=device == "cpu",
            bf16=bf16,
            seed=repeat,
        )
        rows = in_order(pieces, batches)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        transformers.Trainer(model, arguments, data_collator=collator, train_dataset=rows).train()
    return {**meter.sample(), "epoch_padding": epoch_padding, "gigabytes": peak_gigabytes()}
