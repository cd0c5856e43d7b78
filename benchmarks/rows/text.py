"""Tokenizing and making batches, from texts that are already in memory."""

from benchmarks import inputs
from benchmarks.report import Result, Samples, median, speedup
from benchmarks.rows.settings import GPT2, SAME, toxic
from benchmarks.sitting import Call, Sitting


def _tokenizing(sitting: Sitting, name: str | None) -> tuple[Samples, str, str]:
    """The samples, the faster way to give `datasets.map` every core, and a note."""
    folder, rows = inputs.comments(sitting, sitting.size(None, 1000))
    chosen = ["data=toxic", f"data.path={folder}", "tokenizer=pretrained", f"tokenizer.name={name}"]
    ways = {"threads": None, **({"processes": sitting.threads} if sitting.threads > 1 else {})}
    samples = sitting.in_turn(
        {
            "ours": Call("ours.preparing:tokenize", {"overrides": chosen if name else toxic(folder)}),
            **{
                way: Call("peers.datasets_scripts:tokenize", {"folder": folder, "name": name, "processes": processes})
                for way, processes in ways.items()
            },
        }
    )
    faster = min(ways, key=lambda way: median(samples[way], "seconds"))
    ours, theirs = (median(samples[each], "tokens") for each in ("ours", faster))
    if name and ours != theirs:
        raise RuntimeError(f"One tokenizer gave {ours} tokens and {theirs}.")
    return samples, faster, f"{rows:,} comments; {ours:,.0f} tokens, the peer's {theirs:,.0f}. The peer on {faster}."


def words(sitting: Sitting) -> Result:
    samples, peer, note = _tokenizing(sitting, None)
    work, against = "word tokenizing, fit and encode", "`datasets.map` with a fast tokenizer on every core"
    return Result([speedup(work, against, samples["ours"], samples[peer], 4, 10)], note, samples)


def subwords(sitting: Sitting) -> Result:
    samples, peer, note = _tokenizing(sitting, GPT2)
    work, against = "subword encoding", "`datasets.map` with the same tokenizer on every core"
    return Result([speedup(work, against, samples["ours"], samples[peer], 1.3, 2)], f"GPT-2's, on {note}", samples)


def batches(sitting: Sitting) -> Result:
    folder, rows = inputs.comments(sitting, sitting.size(12_800, 320))
    samples = sitting.in_turn(
        {
            "ours": Call("ours.preparing:make_batches", {"overrides": [*toxic(folder), *SAME, "padding=longest"]}),
            "datasets": Call("peers.datasets_scripts:make_batches", {"folder": folder}),
        }
    )
    work, against = "making batches, with no model", "`datasets` rows and a padding collator"
    line = speedup(work, against, samples["ours"], samples["datasets"], 15, 50, "rows/s")
    return Result([line], f"an epoch of {rows:,} comments, shuffled, as tensors padded to their longest.", samples)
