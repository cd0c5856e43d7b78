"""Fine-tuning a causal model on answers: TRL's SFTTrainer, and a bare loop over a stock `transformers` model."""

import itertools
import tempfile
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
import trl
from torch.nn import functional

from benchmarks.meter import feed, metered
from benchmarks.ours.preparing import batches, prepare
from benchmarks.peers.batches import feed_the_meter, in_order, typical_batches


def with_trl(
    repeat: int, folder: Path, name: str, device: str, batch_size: int, steps: int, bf16: bool, tuned: bool
) -> dict[str, float]:
    """Tuned, it groups by length and does no gradient checkpointing. The prompts are laid out as the product's are."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encode(row: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer(f"### User:\n{row['question']}\n\n### Assistant:\n")["input_ids"]
        answer = [*tokenizer(row["answer"])["input_ids"], tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    rows = datasets.Dataset.from_json(str(folder / "train.jsonl")).map(encode, remove_columns=["question", "answer"])
    lengths = np.array(list(map(len, rows[:]["input_ids"])))
    chosen, epoch_padding = typical_batches(lengths, batch_size, steps, np.random.default_rng(repeat), tuned)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    feed_the_meter(model)
    with tempfile.TemporaryDirectory() as output, metered(1 + steps) as meter:
        arguments = trl.SFTConfig(
            output,
            per_device_train_batch_size=batch_size,
            train_sampling_strategy="sequential",
            activation_checkpointing=not tuned,
            save_strategy="no",
            report_to="none",
            use_cpu=device == "cpu",
            bf16=bf16,
            seed=repeat,
        )
        trl.SFTTrainer(model, arguments, train_dataset=in_order(rows, chosen), processing_class=tokenizer).train()
    return {**meter.sample(), "epoch_padding": epoch_padding}


def bare_loop(repeat: int, overrides: list[str], name: str, device: str, steps: int, bf16: bool) -> dict[str, float]:
    """It gets the product's sorted batches ready-made, and runs the output layer at the answers' positions only."""
    with prepare([*overrides, f"seed={repeat}"]) as prepared:
        ready = [
            batch.map(lambda tensor: tensor.to(device)) for batch in itertools.islice(batches(prepared), 1 + steps)
        ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    with metered() as meter:
        for batch in ready:
            (field,), target = batch.fields.values(), batch.target
            assert target is not None
            feed(field.mask)
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                hidden = model.base_model(field.values, attention_mask=field.mask, use_cache=False).last_hidden_state
                logits = model.get_output_embeddings()(hidden[target.mask])
            functional.cross_entropy(logits.float(), target.values[target.mask].long()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return meter.sample()
