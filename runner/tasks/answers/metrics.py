"""Scores of written texts. Each output has a list of references, and is scored against all of them."""

import unicodedata
from collections import Counter
from itertools import zip_longest
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from runner.data.audio.normalize import Normalizer
from runner.errors import import_extra
from runner.runs.row_metrics import RowMetric


def exact_match(outputs: list[str], references: list[list[str]]) -> float:
    """Return the share of outputs that equal one of their references, but for white space at either end."""
    hits = [_composed(output) in map(_composed, own) for output, own in zip(outputs, references, strict=True)]
    return sum(hits) / len(hits)


def _composed(text: str) -> str:
    """Normalise a text, so that an accent is the same whether it is stored with its letter or after it."""
    return unicodedata.normalize("NFC", text).strip()


def sacrebleu_scores(outputs: list[str], references: list[list[str]]) -> dict[str, tuple[float, str]]:
    """Return each corpus score, from 0 to 100, with its signature."""
    # sacreBLEU takes a list for each place among the references, with None where an output has fewer.
    streams: Any = list(zip_longest(*references))
    metrics = {"bleu": BLEU(force=True), "bleu_lowercase": BLEU(force=True, lowercase=True), "chrf": CHRF()}
    return {
        name: (metric.corpus_score(outputs, streams).score, str(metric.get_signature()))
        for name, metric in metrics.items()
    }


def bleu_by_row(outputs: list[str], references: list[list[str]], lowercase: bool = False) -> RowMetric:
    """Return the counts of n-grams that corpus BLEU adds up."""
    # effective_order only quiets a warning: the counts do not depend on it.
    bleu = BLEU(force=True, effective_order=True, lowercase=lowercase)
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


def word_error_rate(outputs: list[str], references: list[list[str]], normalizer: Normalizer) -> float | None:
    """Divide all word errors by all words."""
    errors, words = (int(counts.sum()) for counts in wer_by_row(outputs, references, normalizer).arrays)
    return errors / words if words else None


def wer_by_row(outputs: list[str], references: list[list[str]], normalizer: Normalizer) -> RowMetric:
    """Count word errors and words, after normalising both sides. Each output takes its nearest reference."""
    distance = import_extra("rapidfuzz.distance", "audio").Levenshtein.distance
    rows = []
    for output, own in zip(outputs, references, strict=True):
        heard, said = normalizer(output).split(), [normalizer(reference).split() for reference in own]
        rows.append(min((distance(truth, heard), len(truth)) for truth in said))
    return RowMetric.of("ratio", *np.array(rows).reshape(-1, 2).T)
