"""How likely each label is to be wrong, judged by linear models that did not train on its row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

DOUBTFUL = 0.5  # from this score on, a label is more likely wrong than right
_FEW_ITEMS = 10_000  # up to which 10 folds are worth their time; more items take 5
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
    folds = _folds(choices, clusters[choices.rows])
    doubts, others = np.zeros(choices.answers.shape), choices.answers.copy()
    for question, given in enumerate(choices.answers.T):
        known = given >= 0
        fitted = known & (choices.rows < training_rows)
        if len(np.unique(given[fitted])) < 2:
            continue
        evidence = _out_of_fold(choices, given, fitted, folds)
        chances, logits = _chance_of_noise(evidence, given, fitted)
        logits[np.arange(len(given)), given] = -np.inf
        doubts[:, question], others[:, question] = known * chances, logits.argmax(axis=1)
    scores = np.zeros(len(clusters))
    np.maximum.at(scores, choices.rows, doubts.max(axis=1))
    suggested = np.where(doubts >= DOUBTFUL, others, choices.answers)
    return Doubts(scores, choices.spell(choices.answers), choices.spell(suggested))


def _folds(choices: Choices, clusters: np.ndarray) -> np.ndarray:
    """Deal the clusters out class by class, so that every fold has its share of each."""
    _, first, cluster_of_item = np.unique(clusters, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), choices.answers[first, 0]))
    return (np.argsort(order) % (10 if len(clusters) <= _FEW_ITEMS else 5))[cluster_of_item]


def _out_of_fold(choices: Choices, given: np.ndarray, fitted: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return [items, classes, 2]: each class's log odds, and the log of the item's likeness to its mean item.

    The odds tell similar classes apart. The likeness tells an unlikely class from an absurd one.
    """
    from sklearn.preprocessing import normalize  # scikit-learn takes a second to import

    from runner.tasks.tfidf import linear_outputs

    evidence, flags = (
        np.zeros((len(given), choices.classes, 2), np.float32),
        given[:, None] == np.arange(choices.classes),
    )
    for fold in np.unique(folds):
        train, judged = fitted & (folds != fold), folds == fold
        if not train.any():
            continue
        seen, unseen, is_pair = choices.features[train], choices.features[judged], choices.classes == 2
        odds = linear_outputs(seen, unseen, flags[train, int(is_pair) :], True, seen.shape[1] > seen.shape[0])
        evidence[judged, :, 0] = np.hstack([-odds, odds]) / 2 if is_pair else odds
        means = normalize((seen.T @ flags[train].astype(np.float32)).T)
        evidence[judged, :, 1] = np.log(normalize(unseen) @ means.T + 0.01)
    return evidence


def _chance_of_noise(evidence: np.ndarray, given: np.ndarray, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Take each label for a draw from the model or for noise. Return the chance that it is wrong, and the logits.

    The weights of the evidence and of the classes' shares, the share of noise and how far noise favours common classes
    are fitted by maximum likelihood.
    """
    from scipy.optimize import minimize
    from scipy.special import softmax

    counts = np.bincount(given[fitted], minlength=evidence.shape[1]) + 1
    shares = counts / counts.sum()

    def weigh(parameters: np.ndarray, evidence: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, ...]:
        odds, likeness, prior, noise, by_share = parameters
        logits = evidence @ [odds, likeness] + prior * np.log(shares)
        own = softmax(logits, axis=1)[np.arange(len(given)), given]
        drawn = noise * (by_share * shares[given] + (1 - by_share) / len(shares))
        return own * (1 - noise) + drawn, (1 - own) * drawn, logits

    items = np.flatnonzero(fitted)[:: 1 + int(fitted.sum()) * len(shares) // _MOST_CELLS_FITTED]
    sample = evidence[items].astype(float), given[items]
    best = minimize(
        lambda parameters: -np.log(weigh(parameters, *sample)[0]).mean(),
        x0=[1.0, 1.0, 0.0, 0.1, 0.5],
        bounds=[(0.01, 20), (0, 20), (-1, 1), _NOISE, (0, 1)],
    )
    likelihood, wrong, logits = weigh(best.x, evidence, given)
    return wrong / likelihood, logits
