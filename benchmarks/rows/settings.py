"""The product's overrides that match the peers' scripts. They are spelled out, so that a new default moves no row."""

from pathlib import Path

GPT2 = "distilbert/distilgpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def toxic(folder: Path, device: str = "cpu", min_count: int = 2) -> list[str]:
    return [
        *("data=toxic", f"data.path={folder}", "trainer.max_epochs=1", f"trainer.accelerator={device}"),
        *("tokenizer.vocab_size=30000", f"tokenizer.min_count={min_count}", "padding.max_length=200"),
        *("tokenizer=word", "model=gru", "model.embedding=128", "model.hidden=64", "model.dropout=0.5"),
    ]


def shipped(folder: Path, device: str = "cpu") -> list[str]:
    """The one exception: an epoch of the headline command, whatever its defaults are."""
    return ["data=toxic", f"data.path={folder}", "trainer.max_epochs=1", f"trainer.accelerator={device}"]


SAME = ["padding.batch_size=64", "optim.lr=8e-3"]
BEST = ["padding.batch_size=256", "optim.lr=2e-2"]  # chosen on the validation rows, with a seed that no repeat uses
