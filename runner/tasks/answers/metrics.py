"""Scores of written texts. Each output has a list of references, and is scored against all of them."""

import re
import unicodedata
from collections import Counter
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
from sacrebleu.metrics import BLEU, CHRF

from runner.data.audio.normalize import Normalizer
from runner.data.corpus import SOURCE, Columns
from runner.errors import import_extra
from runner.runs.row_metrics import RowMetric

_HAN = re.compile(r"[\u3400-\u9fff\uf900-\ufaff]")
# Thai, Lao, Tibetan, Burmese, Khmer and the Japanese kana, which are written without spaces too.
_OTHER_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


def group_references(rows: pa.Table, columns: Columns) -> tuple[np.ndarray, list[list[str]]]:
    """Return the first row of each distinct input, in rising order, and all the references of that input.

    The sources of a mixture are scored apart, so an input that two of them have counts once in each.
    """
    names = [*columns.inputs, *([SOURCE] if SOURCE in rows.column_names else [])]
    inputs = zip(*(rows[name].to_pylist() for name in names), strict=True)
    groups: dict[tuple[str, ...], tuple[int, list[str]]] = {}
    for place, (cells, reference) in enumerate(zip(inputs, rows[columns.target[0]].to_pylist(), strict=True)):
        groups.setdefault(cells, (place, []))[1].append(reference)
    first_rows = np.array([place for place, _ in groups.values()], dtype=np.int64)
    return first_rows, [references for _, references in groups.values()]


def text_metrics(outputs: list[str], references: list[list[str]]) -> dict[str, RowMetric]:
    """`exact` is the share of outputs that equal a reference, but for white space at either end."""
    hits = [_composed(output) in map(_composed, own) for output, own in zip(outputs, references, strict=True)]
    return {
        "exact": RowMetric.mean(np.array(hits)),
        "bleu": bleu_by_row(outputs, references),
        "bleu_lowercase": bleu_by_row(outputs, references, lowercase=True),
        "chrf": chrf_by_row(outputs, references),
    }


def _composed(text: str) -> str:
    """Normalise a text, so that an accent is the same whether it is stored with its letter or after it."""
    return unicodedata.normalize("NFC", text).strip()


def _bleu(wanted: list[list[str]], **settings: Any) -> BLEU:
    """Choose the tokenizer by the references' script. The usual one takes a sentence without spaces for a word."""
    text = " ".join(reference for own in wanted for reference in own)
    han, other = (len(script.findall(text)) for script in (_HAN, _OTHER_UNSPACED))
    tokenizer = "13a" if han + other <= len(text.split()) else "zh" if other < han / 10 else "char"
    return BLEU(force=True, tokenize=tokenizer, **settings)


def signatures(references: list[list[str]]) -> dict[str, str]:
    """Return the `signature/*` keys, which say with what settings sacreBLEU gives the same scores."""
    # sacreBLEU takes a list for each place among the references, with None where an output has fewer.
    streams: Any = list(zip_longest(*references))
    metrics = {
        "bleu": _bleu(references, references=streams),
        "bleu_lowercase": _bleu(references, lowercase=True, references=streams),
        "chrf": CHRF(references=streams),
    }
    return {f"signature/{name}": str(metric.get_signature()) for name, metric in metrics.items()}


def bleu_by_row(outputs: list[str], references: list[list[str]], lowercase: bool = False) -> RowMetric:
    """Return the counts of n-grams that corpus BLEU adds up."""
    # effective_order only quiets a warning: the counts do not depend on it.
    bleu = _bleu(references, effective_order=True, lowercase=lowercase)
    scores = [bleu.sentence_score(output, own) for output, own in zip(outputs, references, strict=True)]
    parts = [(score.counts, score.totals, (score.sys_len, score.ref_len)) for score in scores]
    return RowMetric.of("bleu", *map(np.array, zip(*parts, strict=True)))


def chrf_by_row(outputs: list[str], references: list[list[str]]) -> RowMetric:
    """Return the counts of character n-grams that corpus chrF adds up, against each output's best reference."""
    chrf, rows = CHRF(), []
    for output, own in zip(outputs, references, strict=True):
        best = max(own, key=lambda text: chrf.sentence_score(output, [text]).score) if len(own) > 1 else own[0]
        orders = zip(_character_ngrams(output), _character_ngrams(best), strict=True)
        rows.append([((ours & true).total(), ours.total() if true else 0, true.total()) for ours, true in orders])
    return RowMetric.of("chrf", *np.moveaxis(np.array(rows), -1, 0))


def _character_ngrams(text: str) -> list[Counter[str]]:
    letters = "".join(text.split())
    sizes = range(1, CHRF.CHAR_ORDER + 1)
    return [Counter(letters[start : start + size] for start in range(len(letters) - size + 1)) for size in sizes]


def wer_by_row(outputs: list[str], references: list[list[str]], normalizer: Normalizer) -> RowMetric:
    """Count word errors and words, after normalising both sides. Each output takes its nearest reference."""
    distance = import_extra("rapidfuzz.distance", "audio").Levenshtein.distance
    rows = []
    for output, own in zip(outputs, references, strict=True):
        heard, said = normalizer(output).split(), [normalizer(reference).split() for reference in own]
        rows.append(min((distance(truth, heard), len(truth)) for truth in said))
    return RowMetric.of("ratio", *np.array(rows).reshape(-1, 2).T)
