"""How likely each label is to be wrong, judged by linear models that did not train on its row."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

DOUBTFUL = 0.5  # from this score on, a label is more likely wrong than right
_FOLDS = 5
_NOISE = (0.02, 0.4)  # the share of wrong labels is fitted in this range; at 0 no row would rank above another
_MOST_CELLS_FITTED = 500_000  # of logits, to which the noise is fitted


@dataclass
class Choices:
    """What the rows' labels decide. An item is a row, or one of its words, and it answers one or more questions."""

    features: Any  # a sparse matrix [items, features]
    rows: np.ndarray  # the row of each item, in rising order
    answers: np.ndarray  # int [items, questions]: a class, or -1 where none is given
    classes: int
    spell: Callable[[np.ndarray], Sequence[str]]  # from such answers to a cell for each row


@dataclass
class Doubts:
    """An entry for each row."""

    scores: np.ndarray  # the probability that the most doubtful part of its label is wrong
    labels: Sequence[str]
    suggested: Sequence[str]


def doubt_labels(choices: Choices, clusters: np.ndarray, training_rows: int) -> Doubts:
    """Judge all rows by models of the first `training_rows`, so that no held-out label has a say about a training row.

    The rows of a cluster share a fold, or a wrong label's copy would vouch for it.
    """
    folds = (np.random.default_rng(0).permutation(clusters.max() + 1) % _FOLDS)[clusters][choices.rows]
    doubts, others = np.zeros(choices.answers.shape), choices.answers.copy()
    for question, given in enumerate(choices.answers.T):
        known = given >= 0
        fitted = known & (choices.rows < training_rows)
        if len(np.unique(given[fitted])) < 2:
            continue
        trusted = fitted
        for _ in range(2):  # the second round does not learn from what the first found wrong
            logits = _out_of_fold(choices, given, trusted, folds)
            doubts[:, question] = known * _chance_of_noise(logits, given, fitted)
            trusted = fitted & (doubts[:, question] < DOUBTFUL)
        logits[np.arange(len(given)), given] = -np.inf
        others[:, question] = logits.argmax(axis=1)
    scores = np.zeros(len(clusters))
    np.maximum.at(scores, choices.rows, doubts.max(axis=1))
    suggested = np.where(doubts >= DOUBTFUL, others, choices.answers)
    return Doubts(scores, choices.spell(choices.answers), choices.spell(suggested))


def _out_of_fold(choices: Choices, given: np.ndarray, trusted: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the margins [items, classes] of support vector machines. A class that a fold lacks has a margin of -1."""
    from sklearn.svm import LinearSVC  # scikit-learn takes a second to import

    margins = np.full((len(given), choices.classes), -1.0)
    for fold in np.unique(folds):
        train, judged = trusted & (folds != fold), folds == fold
        if len(classes := np.unique(given[train])) < 2:
            continue
        with warnings.catch_warnings(action="ignore"):  # they advise on settings that a user cannot reach
            model = LinearSVC(C=0.3, tol=0.1, dual=True, random_state=0).fit(choices.features[train], given[train])
        own = model.decision_function(choices.features[judged])
        margins[np.ix_(judged, classes)] = np.stack([-own, own], axis=1) if own.ndim == 1 else own
    return margins


def _chance_of_noise(margins: np.ndarray, given: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Take each label for a draw from the model or for noise, and return the chance that it is wrong.

    The margins' scale, the weight of the classes' shares, the share of noise and how far noise favours common classes
    are fitted by maximum likelihood.
    """
    from scipy.optimize import minimize
    from scipy.special import softmax

    counts = np.bincount(given[fitted], minlength=margins.shape[1]) + 1
    shares = counts / counts.sum()

    def right_and_wrong(parameters: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale, prior, noise, by_share = parameters
        own = softmax(scale * margins[items] + prior * np.log(shares), axis=1)[np.arange(len(items)), given[items]]
        drawn = noise * (by_share * shares[given[items]] + (1 - by_share) / len(shares))
        return own * (1 - noise + drawn), (1 - own) * drawn

    items = np.flatnonzero(fitted)
    items = items[:: 1 + margins[fitted].size // _MOST_CELLS_FITTED]
    best = minimize(
        lambda parameters: -np.log(np.add(*right_and_wrong(parameters, items))).mean(),
        x0=[5.0, 0.0, 0.1, 0.5],
        bounds=[(0.01, 50), (-1, 1), _NOISE, (0, 1)],
    )
    right, wrong = right_and_wrong(best.x, np.arange(len(given)))
    chance: np.ndarray = wrong / (right + wrong)
    return chance
