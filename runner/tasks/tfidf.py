"""Linear models for the baseline and the audit: scikit-learn's TF-IDF, under logistic or ridge regression."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from runner.data.background import Workers, cores
from runner.data.corpus import Columns
from runner.data.fields.number import as_floats

_VECTORIZERS: list[dict[str, Any]] = [
    {"ngram_range": (1, 2), "token_pattern": r"\w+"},
    {"ngram_range": (1, 4), "analyzer": "char_wb"},
]
_FEWEST_ROWS_TRIED, _MOST_ROWS_TRIED, _BINS = 30, 5000, 300  # of `explained_by_each`
_WORTH_PROCESSES, _MOST_PROCESSES = 60_000_000, 8  # stored features times outputs, which take about 5 seconds
_Block = tuple[Any, Any]  # some features of the training rows, and the same of the held-out rows


def fit_and_predict(
    train: pa.Table, held_out: pa.Table, columns: Columns, targets: np.ndarray, are_flags: bool
) -> np.ndarray:
    """Return `linear_outputs` for the held-out rows."""
    return linear_outputs(*features_of(train, held_out, columns), targets, are_flags, is_wide=bool(columns.text))


def linear_outputs(seen: Any, unseen: Any, targets: np.ndarray, are_flags: bool, is_wide: bool) -> np.ndarray:
    """Fit a model for each column of `targets` [seen rows, outputs], which has NaN where a value is not known.

    Return [unseen rows, outputs]: log odds for flags, and otherwise values on the scale of `targets`.
    """
    is_long = sparse.issparse(seen) and seen.nnz * targets.shape[1] > _WORTH_PROCESSES and targets.shape[1] > 1
    parts = np.array_split(targets, min(cores(), targets.shape[1], _MOST_PROCESSES) if is_long else 1, axis=1)
    # Not threads, among which liblinear would share one random generator.
    with contextlib.closing(Workers(len(parts) if len(parts) > 1 else 0)) as workers:
        return np.hstack(workers.map(_fit_each, [(seen, unseen, part, are_flags, is_wide) for part in parts]))


def _fit_each(seen: Any, unseen: Any, targets: np.ndarray, are_flags: bool, is_wide: bool) -> np.ndarray:
    outputs = []
    with warnings.catch_warnings(action="ignore"):  # they advise on settings that a user cannot reach
        for values in targets.T:
            known = ~np.isnan(values)
            features, values = seen if known.all() else seen[known], values[known]
            if not are_flags:
                outputs.append(Ridge().fit(features, values).predict(unseen))
            elif len(np.unique(values >= 0.5)) == 1:
                outputs.append(np.full(unseen.shape[0], np.log(len(values) + 1) * (1 if values[0] >= 0.5 else -1)))
            else:
                # With more features than rows, the dual problem takes a fraction of the time.
                model = LogisticRegression(C=10, solver="liblinear", dual=is_wide, tol=0.01, random_state=0)
                outputs.append(model.fit(features, values >= 0.5).decision_function(unseen))
    return np.stack(outputs, axis=1)


def features_of(train: pa.Table, held_out: pa.Table, columns: Columns) -> tuple[Any, Any]:
    """Return a sparse matrix for each table. The vocabularies and scales are those of `train`."""
    with warnings.catch_warnings(action="ignore"):
        blocks = [*_text_features(train, held_out, columns), *_other_features(train, held_out, columns)]
    blocks = blocks or [(np.ones((len(train), 1)), np.ones((len(held_out), 1)))]
    seen, unseen = (sparse.hstack(list(map(sparse.csr_matrix, side)), "csr") for side in zip(*blocks, strict=True))
    return seen, unseen


def explained_by_each(rows: pa.Table, columns: Columns, targets: np.ndarray) -> dict[str, float]:
    """Return the share of the variance of `targets` that an input column explains alone, on rows held out for that.

    The column with the most text is left out, since it is the one that a model is meant to read.
    """
    places = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(targets).any(axis=1)))[:_MOST_ROWS_TRIED]
    rows, targets, cut = rows.take(places), targets[places], len(places) * 3 // 4
    if len(columns.inputs) < 2 or cut < _FEWEST_ROWS_TRIED or not (variance := targets[cut:].var(axis=0).sum()):
        return {}
    main = max(columns.text, key=lambda name: rows[name].nbytes, default=None)
    explained = {}
    for name in (name for name in columns.inputs if name != main and name not in columns.pair):
        column = rows[name]
        if name in columns.numeric:  # in bins, since a code may stand for a class as a category does
            values = as_floats(column)
            edges = np.unique(np.sort(values)[:: 1 + len(values) // _BINS])
            column = pa.array(np.searchsorted(edges, values).astype(str))
        alone, role = pa.table({name: column}), "text" if name in columns.text else "categorical"
        seen, unseen = features_of(alone[:cut], alone[cut:], Columns(**{role: (name,)}))
        predicted = Ridge(alpha=0.1).fit(seen, targets[:cut]).predict(unseen).reshape(targets[cut:].shape)
        explained[name] = float(1 - np.square(predicted - targets[cut:]).mean(axis=0).sum() / variance)
    return explained


def _text_features(train: pa.Table, held_out: pa.Table, columns: Columns) -> Iterator[_Block]:
    """Count n-grams. A pair's texts share a vocabulary, so that their difference and similarity can be features too."""
    alone = [(name,) for name in columns.text if name not in columns.pair]
    for names in filter(None, [columns.pair, *alone]):
        texts = [[text for name in names for text in rows[name].to_pylist()] for rows in (train, held_out)]
        for settings in _VECTORIZERS:
            vectorizer = TfidfVectorizer(sublinear_tf=True, **settings)
            with contextlib.suppress(ValueError):  # the column has no word at all
                sides = vectorizer.fit_transform(texts[0]), vectorizer.transform(texts[1])
                yield sides if len(names) == 1 else (_of_pairs(sides[0]), _of_pairs(sides[1]))


def _of_pairs(stacked: Any) -> Any:
    count = stacked.shape[0] // 2
    first, second = stacked[:count], stacked[count:]
    return sparse.hstack([first, second, abs(first - second), sparse.csr_matrix(first.multiply(second).sum(axis=1))])


def _other_features(train: pa.Table, held_out: pa.Table, columns: Columns) -> Iterator[_Block]:
    for name in columns.categorical:
        encoder = OneHotEncoder(handle_unknown="ignore")
        seen, unseen = (rows[name].fill_null("").to_numpy()[:, None] for rows in (train, held_out))
        yield encoder.fit_transform(seen), encoder.transform(unseen)
    for name in columns.numeric:
        imputer = SimpleImputer(add_indicator=True, keep_empty_features=True)
        ranks = make_pipeline(QuantileTransformer(random_state=0), imputer)
        seen, unseen = (as_floats(rows[name])[:, None] for rows in (train, held_out))
        yield ranks.fit_transform(seen), ranks.transform(unseen)
