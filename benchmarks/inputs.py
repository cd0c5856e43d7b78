"""The files that both sides of a row read, written once a sitting."""

import gzip
import itertools
from pathlib import Path

import pyarrow as pa
from pyarrow import csv, parquet

from benchmarks.listings import write_listings
from benchmarks.ours.preparing import experiment_of, prepare
from benchmarks.sitting import Sitting


def comments(sitting: Sitting, rows: int | None, held_out: int | None = 256) -> tuple[Path, int]:
    """A folder with the first rows of each of the product's splits of the toxic comments, and how many it trains on."""
    folder = sitting.scratch / f"comments-{rows}-{held_out}"
    corpus = experiment_of(["data=toxic", f"data.path={sitting.data / 'toxic'}"]).source.open()
    folder.mkdir(exist_ok=True)
    train = corpus.train[:rows]
    for name, table in {"train": train, "validation": corpus.val[:held_out], "test": corpus.test[:256]}.items():
        if not (path := folder / f"{name}.csv").exists():
            csv.write_csv(table.select(corpus.columns.used), path)
    return folder, len(train)


def sums(sitting: Sitting, rows: int) -> Path:
    """Return a folder with GSM8K's first questions and answers to train on, and one more for each held-out split."""
    folder = sitting.scratch / f"sums-{rows}"
    folder.mkdir(exist_ok=True)
    with gzip.open(sitting.data / "gsm8k" / "train.jsonl.gz") as lines:
        for name, count in {"train": rows, "validation": 1, "test": 1}.items():
            (folder / f"{name}.jsonl").write_bytes(b"".join(itertools.islice(lines, count)))
    return folder


def molecules(sitting: Sitting, rows: int) -> Path:
    """Evenly spaced, since the file keeps similar molecules together."""
    path, table = sitting.scratch / f"molecules-{rows}.csv", csv.read_csv(sitting.data / "smiles" / "chembl.csv")
    csv.write_csv(table.take([len(table) * row // rows for row in range(rows)]), path)
    return path


def web_documents(sitting: Sitting, overrides: list[str]) -> Path:
    """The texts of the product's first window of the mixture."""
    path = sitting.scratch / "documents.parquet"
    with prepare(overrides) as prepared:
        texts = prepared.pipeline.window(0, 0, None).table[prepared.corpus.columns.text[0]]
    parquet.write_table(pa.table({"text": texts}), path)
    return path


def listings(sitting: Sitting, rows: int) -> Path:
    path = sitting.scratch / f"listings-{rows}.tsv"
    if not path.exists():
        real = [
            csv.read_csv(sitting.data / file, parse_options=csv.ParseOptions(newlines_in_values=True))[column]
            for file, column in (("toxic/train.csv", "comment_text"), ("listings/listings.csv", "description"))
        ]
        write_listings(path, rows, pa.concat_arrays([chunk for each in real for chunk in each.chunks]))
    return path
