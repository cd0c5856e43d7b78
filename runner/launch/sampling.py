"""What Optuna does for a search: it draws the trials' values, and tells which keys mattered.

Each call makes a new study from the ranked trials, so a search keeps no state of Optuna's, and a resumed one draws the
same values. The study minimises a trial's place, since scores from different rungs cannot be compared.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from runner.config.search_space import Choices, Range, Space

Values = dict[str, Any]
Ranked = list[tuple[Values, int]]  # each trial's values, and how many trials did better

_TRIALS_TO_LEARN_FROM = 10
_DRAWS_FOR_EACH = 20  # before a space of few values counts as used up


def draw(space: Space, ranked: Ranked, count: int, seed: int) -> list[Values]:
    """Return up to `count` settings that have not been tried.

    They are spread evenly at first. Once there are enough trials to learn from, they lie near the good ones.
    """
    import optuna

    seed, drawn = (seed + len(ranked)) % 2**32, []
    tried = [values for values, _ in ranked]
    with _quietly():
        even = optuna.samplers.QMCSampler(scramble=True, seed=seed)
        learns = len(ranked) >= _TRIALS_TO_LEARN_FROM
        study = _study(space, ranked, optuna.samplers.TPESampler(seed=seed, constant_liar=True) if learns else even)
        for _ in range(count * _DRAWS_FOR_EACH):
            values = {
                key: each.values[number] if isinstance(each := space[key], Choices) else each.rounded(number)
                for key, number in sorted(study.ask(_distributions(space)).params.items())
            }
            if values in tried or values in drawn:
                study.sampler = even  # TPE would keep proposing the best of a few values
            else:
                drawn.append({key: values[key] for key in space})
            if len(drawn) == count:
                break
    return drawn


def importance(space: Space, ranked: Ranked) -> dict[str, float]:
    """Return each key's share of the differences between the trials, by fANOVA. It is empty if all did the same."""
    import optuna

    if len({place for _, place in ranked}) < 2:
        return {}
    with _quietly():
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        shares = optuna.importance.get_param_importances(_study(space, ranked, None), evaluator=evaluator)
    return {key: float(share) for key, share in shares.items()}


def _study(space: Space, ranked: Ranked, sampler: Any) -> Any:
    import optuna

    study = optuna.create_study(direction="minimize", sampler=sampler)
    for values, place in ranked:
        params = {
            key: each.values.index(values[key]) if isinstance(each, Choices) else values[key]
            for key, each in space.items()
        }
        study.add_trial(optuna.trial.create_trial(params=params, distributions=_distributions(space), value=place))
    return study


def _distributions(space: Space) -> dict[str, Any]:
    from optuna import distributions as kinds

    def of(each: Choices | Range) -> Any:
        if isinstance(each, Choices):  # by their places, since Optuna takes no lists as choices
            return kinds.CategoricalDistribution(range(len(each.texts)))
        kind: Any = kinds.IntDistribution if isinstance(each.low, int) else kinds.FloatDistribution
        return kind(each.low, each.high, log=each.log, step=each.step)

    return {key: of(each) for key, each in space.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Optuna announces each study's random name, and warns that the even sampler's interface may change."""
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)
