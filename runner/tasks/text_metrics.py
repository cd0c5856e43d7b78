"""Scores of written texts. Each output has a list of references, and is scored against all of them."""

import unicodedata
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
    """An accent is the same whether it is stored with its letter or after it."""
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


def bleu_by_row(outputs: list[str], references: list[list[str]]) -> RowMetric:
    """Return the counts of n-grams that corpus BLEU adds up."""
    bleu = BLEU(force=True, effective_order=True)  # which only quiets a warning: the counts do not depend on it
    scores = [bleu.sentence_score(output, own) for output, own in zip(outputs, references, strict=True)]
    parts = [(score.counts, score.totals, (score.sys_len, score.ref_len)) for score in scores]
    return RowMetric.of("bleu", *map(np.array, zip(*parts, strict=True)))


def word_error_rate(outputs: list[str], references: list[list[str]], normalizer: Normalizer) -> float | None:
    """Divide all word errors by all words, after normalising both sides. Each output takes its nearest reference."""
    distance = import_extra("rapidfuzz.distance", "audio").Levenshtein.distance
    errors = words = 0
    for output, own in zip(outputs, references, strict=True):
        heard, said = normalizer(output).split(), [normalizer(reference).split() for reference in own]
        own_errors, own_words = min((distance(truth, heard), len(truth)) for truth in said)
        errors, words = errors + own_errors, words + own_words
    return errors / words if words else None
