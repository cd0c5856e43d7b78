"""python -m benchmarks.gpu: train each kind of model for a minute, on generated data and random weights.

It needs no network, no data and no installed runner. The scores mean nothing; speed and memory are what it measures.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers

from runner.__main__ import main as run
from runner.runs.atomic import write_text
from runner.runs.folder import RunFolder

_SPECIAL = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_TABLE = "data=table data.path={folder}/rows.jsonl data.text=text data.target=label"
_CHAT = "data=chat data.path={folder}/chats.jsonl generate.rows=0"
_LLAMA = f"{_CHAT} model=pretrained model.name={{folder}}/llama padding=packed padding.max_length=1024"
ROWS = {
    "default": _TABLE,
    "transformer": f"{_TABLE} model=transformer",
    "bert": f"{_TABLE} model=pretrained model.name={{folder}}/bert",
    "chat": _LLAMA,
    "chat_lora": f"{_LLAMA} model.lora.rank=16",
}
_SHOWN = ("device", "precision", "model/parameters", "progress/steps", "speed/real_tokens_per_s", "memory/gpu_peak_mb")


def write_data(folder: Path, words: list[str], rows: int) -> None:
    """Words follow Zipf's law, and lengths are log-normal, as in real text."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.8, 0.7, 2 * rows).astype(int).clip(3, 250)
    drawn = (len(words) ** rng.random(lengths.sum())).astype(int) - 1
    texts = [" ".join(words[number] for number in own) for own in np.split(drawn, lengths.cumsum()[:-1])]
    table = ({"text": text, "label": "ab"[len(text) % 2]} for text in texts[:rows])
    chats = (
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in zip(texts[:rows], texts[rows:], strict=True)
    )
    for name, records in (("rows", table), ("chats", chats)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def write_checkpoints(folder: Path, words: list[str], width: int, layers: int) -> None:
    vocabulary = {token: number for number, token in enumerate([*_SPECIAL.values(), *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)
    sizes = {"vocab_size": len(vocabulary), "hidden_size": width, "intermediate_size": 4 * width}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": max(1, width // 64)}
    for family, kind in (("bert", transformers.AutoModel), ("llama", transformers.AutoModelForCausalLM)):
        config = transformers.AutoConfig.for_model(family, pad_token_id=0, bos_token_id=2, eos_token_id=3, **sizes)
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)


def measure(name: str, folder: Path, tiny: bool) -> dict[str, Any]:
    own = [setting.format(folder=folder) for setting in ROWS[name].split()]
    length = ["trainer.max_steps=2"] if tiny else ["trainer.max_epochs=3", "trainer.max_time=00:00:01:00"]
    held_out = [f"data.{split}_size={0.1 if tiny else 0.01}" for split in ("val", "test")]
    if code := run(
        [*own, *length, *held_out, "logger=none", "baseline.linear=false", f"hydra.run.dir={folder}/runs/{name}"]
    ):
        raise RuntimeError(f"The run ended with code {code}.")
    return RunFolder(folder / "runs" / name).results()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to see on any device that every row runs")
    parser.add_argument("--out", type=Path, default=Path("outputs/benchmarks/gpu.json"), help="gets each run's results")
    flags = parser.parse_args(arguments)
    if not (flags.tiny or torch.cuda.is_available()):
        parser.error("torch sees no CUDA GPU. With --tiny it runs on a CPU.")
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    measured = {}
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as scratch:
        folder = Path(scratch)
        os.environ["RUNNER_CACHE"] = str(folder / "cache")
        vocabulary, rows, width, layers = (50, 40, 16, 1) if flags.tiny else (50_000, 50_000, 768, 12)
        words = [f"w{number}" for number in range(vocabulary)]
        write_data(folder, words, rows)
        write_checkpoints(folder, words, width, layers)
        for name in flags.only:
            try:
                measured[name] = measure(name, folder, flags.tiny)
            except Exception:  # the other rows are still worth their minute
                traceback.print_exc()
            write_text(flags.out, json.dumps(measured, indent=1))
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", f"with torch {torch.__version__}")
    print("row", *_SHOWN, sep="\t")
    for name in flags.only:
        print(name, *([measured[name].get(key, "") for key in _SHOWN] if name in measured else ["failed"]), sep="\t")
    return int(set(measured) != set(flags.only))


if __name__ == "__main__":
    sys.exit(main())
