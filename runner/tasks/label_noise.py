"""How likely each label is to be wrong, judged by simple models that did not train on its row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

DOUBTFUL = 0.5  # from this score on, a label is more likely wrong than right
_FEW_ITEMS = 10_000  # up to which 10 folds are worth their time; more items take 5
_LEAST_NOISE = 0.02  # of the labels; with none, no row would rank above another
_PRICE_OF_A_CONFUSION = 0.15  # in log likelihood, for each label that is put down to other than random noise
_MOST_PAIRS = 3_000_000  # of items that are compared in a fold; more items are compared with a sample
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
        chances, others[:, question] = _chance_of_noise(evidence, choices.features, given, fitted)
        doubts[:, question] = known * chances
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
    """Return [items, classes, 4]: what each of the `_opinions` makes of each class."""
    evidence = np.zeros((len(given), choices.classes, 4), np.float32)
    flags = (given[:, None] == np.arange(choices.classes)).astype(np.float32)
    for fold in np.unique(folds):
        train, judged = fitted & (folds != fold), folds == fold
        if train.any():
            for place, opinion in enumerate(_opinions(choices.features[train], choices.features[judged], flags[train])):
                evidence[judged, :, place] = opinion - opinion.mean(axis=1, keepdims=True)
    return evidence


def _opinions(seen: Any, unseen: Any, flags: np.ndarray) -> Iterator[np.ndarray]:
    """Yield up to four matrices [unseen items, classes], which are higher where a class is likelier."""
    from sklearn.linear_model import Ridge  # scikit-learn takes a second to import
    from sklearn.preprocessing import normalize

    from runner.tasks.tfidf import linear_outputs

    is_pair = flags.shape[1] == 2
    odds = linear_outputs(seen, unseen, flags[:, int(is_pair) :], True, seen.shape[1] > seen.shape[0])
    yield -np.logaddexp(0, -np.hstack([-odds, odds]) if is_pair else -odds)  # logistic regression's log probabilities
    seen, unseen = normalize(seen.astype(np.float32)), normalize(unseen.astype(np.float32))
    means = normalize((seen.T @ flags).T)
    yield np.log(unseen @ means.T + 0.01)  # the likeness to a class's mean tells an unlikely class from an absurd one
    if is_pair:
        return
    # Here a class shares its support with those that are like it, which steadies classes of few items.
    ridge = Ridge(fit_intercept=False, solver="sparse_cg", tol=0.1, max_iter=20)
    yield ridge.fit(seen, flags).predict(unseen) @ (means @ means.T)
    step = 1 + seen.shape[0] * unseen.shape[0] // _MOST_PAIRS
    yield np.log((unseen @ seen[::step].T).power(4) @ flags[::step] + 1e-4)  # the votes of the nearest items


def _kinds_of_noise(features: Any, given: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return [3, true class, given class]: how often a label is drawn at random, by its share, or by its likeness."""
    from scipy.special import softmax
    from sklearn.metrics.pairwise import cosine_similarity

    classes = len(shares)
    others = ~np.eye(classes, dtype=bool)
    likeness = cosine_similarity((features.T @ (given[:, None] == np.arange(classes))).T)
    sharpened = 2 * likeness / (likeness.std(axis=1, where=others, keepdims=True) + 1e-6)
    return others * np.stack(np.broadcast_arrays(1 / classes, shares, softmax(np.where(others, sharpened, -np.inf), 1)))


def _chance_of_noise(
    evidence: np.ndarray, features: Any, given: np.ndarray, fitted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the chance that each label is wrong, and the likeliest other class.

    The true class is drawn by the evidence, and noise may then replace it. The weights of the evidence and the rate of
    each kind of noise are fitted together, by the likelihood of the given labels.
    """
    from scipy.optimize import minimize
    from scipy.special import softmax

    counts = np.bincount(given[fitted], minlength=evidence.shape[1]) + 1
    shares = counts / counts.sum()
    kinds = _kinds_of_noise(features[fitted], given[fitted], shares)
    items = np.flatnonzero(fitted)[:: 1 + int(fitted.sum()) * len(shares) // _MOST_CELLS_FITTED]
    sample = evidence[items].astype(float), given[items]
    scales = sample[0].std(axis=(0, 1)) + 1e-6

    def chances(parameters: np.ndarray, evidence: np.ndarray, given: np.ndarray) -> np.ndarray:
        """Return [items, classes]: the chance that an item is of that class, and gets the label that it has."""
        weights, prior, noise = parameters[:4] / scales, parameters[4], np.tensordot(parameters[5:], kinds, 1)
        labelling = noise + np.diag(1 - noise.sum(axis=1))
        joint: np.ndarray = softmax(evidence @ weights + prior * np.log(shares), axis=1) * labelling.T[given]
        return joint

    # Confusions of the labeller look much like those of the models, so they are assumed only on clear evidence.
    prices = _PRICE_OF_A_CONFUSION * (kinds[1:].sum(axis=2) @ shares)
    at_random = _LEAST_NOISE * min(1, 5 * len(shares) * shares.min())  # more would account for all of a rare class
    best = minimize(
        lambda parameters: prices @ parameters[6:] - np.log(chances(parameters, *sample).sum(axis=1)).mean(),
        x0=[scales[0], 0, 0, 0, 0, at_random, 0.02, 0.02],  # from a flat start, rare classes end up as noise
        bounds=[*[(-20, 20)] * 4, (-5, 5), (at_random, 0.4), (_LEAST_NOISE - at_random, 0.25), (0, 0.25)],
    )
    joint = chances(best.x, evidence, given)
    total = joint.sum(axis=1)
    joint[np.arange(len(given)), given] = 0
    return joint.sum(axis=1) / total, joint.argmax(axis=1)
