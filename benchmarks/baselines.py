"""A linear model on the rows and splits of finished runs: python -m benchmarks.baselines RUN_DIR...

Text goes in as TF-IDF of words and word pairs, categories one-hot, and numbers as ranks with a flag for missing ones.
The strength of the penalty is chosen on the validation rows.
"""

import sys

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from runner.config.build import build_source
from runner.data.corpus import Corpus
from runner.runs.folder import RunFolder

_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


def linear_scores(corpus: Corpus) -> tuple[float, float]:
    """Validation and test: the AUC of a binary task, or the RMSLE of a regression."""
    columns, binary = corpus.columns, corpus.task == "binary"
    frames = [split.to_pandas() for split in (corpus.train, corpus.val, corpus.test)]
    features = make_column_transformer(
        *((TfidfVectorizer(ngram_range=(1, 1 if binary else 2), sublinear_tf=True), name) for name in columns.text),
        (OneHotEncoder(handle_unknown="ignore"), list(columns.categorical)),
        (make_pipeline(QuantileTransformer(), SimpleImputer(add_indicator=True)), list(columns.numeric)),
    ).fit(frames[0])
    inputs = [features.transform(frame) for frame in frames]
    values = [frame[columns.target[0]] for frame in frames]
    targets = [each == corpus.labels[1] if binary else np.log1p(each) for each in values]
    scores = []
    for penalty in _PENALTIES:
        model = LogisticRegression(C=1 / penalty, max_iter=1000) if binary else Ridge(penalty)
        model.fit(inputs[0], targets[0])
        score, predict = (
            (roc_auc_score, model.decision_function) if binary else (root_mean_squared_error, model.predict)
        )
        scores.append((score(targets[1], predict(inputs[1])), score(targets[2], predict(inputs[2]))))
    return (max if binary else min)(scores, key=lambda each: each[0])


if __name__ == "__main__":
    table = []
    for folder in map(RunFolder, sys.argv[1:]):
        corpus, results = build_source(folder.config()).open(), folder.results()
        metric = "auc" if corpus.task == "binary" else "rmsle"
        table.append([results[f"val/{metric}"], results[f"test/{metric}"], *linear_scores(corpus)])
    print("run: validation, test; linear model: validation, test")
    for name, row in [*zip(sys.argv[1:], table, strict=True), ("mean", np.mean(table, axis=0))]:
        print(*(f"{each:.4f}" for each in row), name)
