"""A large table, from the launch to the first batch of tensors, with nothing in the cache."""

import shutil
import statistics
from collections.abc import Callable

from benchmarks import inputs
from benchmarks.launches import launch
from benchmarks.report import Line, Result, Sample, column
from benchmarks.sitting import Sitting


def _first_batch(sitting: Sitting, rows: int, tokenizer: str) -> Callable[[int], Sample]:
    path, cache, mark = inputs.listings(sitting, rows), sitting.scratch / "cold", sitting.scratch / "first-batch"
    overrides = ["data=mercari", f"data.path={path}", f"tokenizer={tokenizer}", f"cache_dir={cache}"]

    def take(repeat: int) -> Sample:
        shutil.rmtree(cache, ignore_errors=True)
        mark.unlink(missing_ok=True)
        seen = launch(["-m", "benchmarks.ours.preparing", mark, *overrides], sitting.log, mark.exists, weigh=True)
        # Looking from outside can miss a short peak, and the process's own count misses its workers.
        return {**seen, "gigabytes": max(seen["gigabytes"], int(mark.read_text()) / 1e9)}

    return take


def with_words(sitting: Sitting) -> Result:
    large, small = sitting.size((1_500_000, 150_000), (20_000, 2000))
    samples = sitting.in_turn({f"{rows}": _first_batch(sitting, rows, "word") for rows in (large, small)})
    lines = []
    for rows, time, memory in ((large, (90, 30), (2, 1)), (small, (None, None), (None, None))):
        work, taken = f"{rows:,} Mercari-shaped rows, file to first batch", samples[f"{rows}"]
        lines.append(Line(f"{work}: time", "", "", "", column(taken, "seconds"), "s", *time))
        lines.append(Line(f"{work}: memory", "", "", "", column(taken, "gigabytes"), "GB", *memory))
    megabytes = inputs.listings(sitting, large).stat().st_size / 1e6
    return Result(lines, f"a file of {megabytes:,.0f} MB. Time and memory include importing torch.", samples)


def tenfold(sitting: Sitting) -> Result:
    """Ten times the rows may take one and a half times the memory, the mapped files aside."""
    large, small = sitting.size((15_000_000, 1_500_000), (20_000, 2000))
    samples = sitting.in_turn({f"{rows}": _first_batch(sitting, rows, "word") for rows in (large, small)})
    of_large, of_small = (column(samples[f"{rows}"], "anonymous_gigabytes") for rows in (large, small))
    work, limit = f"{large:,} Mercari-shaped rows, file to first batch", round(1.5 * statistics.median(of_small), 2)
    lines = [
        Line(f"{work}: time", "", "", "", column(samples[f"{large}"], "seconds"), "s"),
        Line(f"{work}: anonymous memory", "", "", "", of_large, "GB", limit),
        Line(f"{small:,} such rows: anonymous memory", "", "", "", of_small, "GB"),
    ]
    megabytes = inputs.listings(sitting, large).stat().st_size / 1e6
    note = f"a file of {megabytes:,.0f} MB. The limit is 1.5 times the smaller table's memory. Both include torch."
    return Result(lines, note, samples)


def with_spacy(sitting: Sitting) -> Result:
    rows = sitting.size(1_500_000, 2000)
    samples = sitting.in_turn({"ours": _first_batch(sitting, rows, "spacy")})
    work = f"{rows:,} rows with `tokenizer=spacy`"
    lines = [
        Line(f"{work}: time", "", "", "", column(samples["ours"], "seconds"), "s", 600, 180),
        Line(f"{work}: memory", "", "", "", column(samples["ours"], "gigabytes"), "GB"),
    ]
    return Result(lines, "the same file. Memory is the sum over spaCy's worker processes and their parent.", samples)
