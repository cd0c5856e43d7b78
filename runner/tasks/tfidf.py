"""The linear baseline: scikit-learn's TF-IDF of words and characters, under logistic or ridge regression."""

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

from runner.data.corpus import Columns
from runner.data.fields.number import as_floats

_VECTORIZERS: list[dict[str, Any]] = [
    {"ngram_range": (1, 2), "token_pattern": r"\w+"},
    {"ngram_range": (1, 4), "analyzer": "char_wb"},
]
_Block = tuple[Any, Any]  # some features of the training rows, and the same of the held-out rows


def fit_and_predict(
    train: pa.Table, held_out: pa.Table, columns: Columns, targets: np.ndarray, are_flags: bool
) -> np.ndarray:
    """Fit a model for each column of `targets` [training rows, outputs], which has NaN where a value is not known.

    Return [held-out rows, outputs]: log odds for flags, and otherwise values on the scale of `targets`.
    """
    with warnings.catch_warnings(action="ignore"):  # they advise on settings that a user cannot reach
        blocks = [*_text_features(train, held_out, columns), *_other_features(train, held_out, columns)]
        seen, unseen = (sparse.hstack(list(map(sparse.csr_matrix, side)), "csr") for side in zip(*blocks, strict=True))
        outputs = []
        for values in targets.T:
            known = ~np.isnan(values)
            features, values = seen if known.all() else seen[known], values[known]
            if not are_flags:
                outputs.append(Ridge().fit(features, values).predict(unseen))
            elif len(np.unique(values >= 0.5)) == 1:
                outputs.append(np.full(len(held_out), np.log(len(values) + 1) * (1 if values[0] >= 0.5 else -1)))
            else:
                # With more features than rows, the dual problem takes a fraction of the time.
                model = LogisticRegression(C=10, solver="liblinear", dual=bool(columns.text), tol=0.01, random_state=0)
                outputs.append(model.fit(features, values >= 0.5).decision_function(unseen))
    return np.stack(outputs, axis=1)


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
