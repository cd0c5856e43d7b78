"""Adding seeds to a sweep's own folder: its jobs keep their numbers, and the new ones follow them."""

from dataclasses import replace
from functools import cache

from runner.config.compose import compose
from runner.config.multirun import Sweep
from runner.runs.folder import SWEEP_FILE, read_versioned


def with_earlier_seeds(sweep: Sweep) -> Sweep:
    """Put the jobs that the sweep's folder lists before the new ones.

    A job is known by its seed and by the place of its other overrides in the grid, since `resume` may change those
    that cannot affect a result. Whether each job still has its folder's settings is checked later.
    """
    record = sweep.folder / SWEEP_FILE
    earlier: list[list[str]] = (read_versioned(record).get("jobs") or []) if record.exists() else []
    before, now = _variants(earlier), _variants(sweep.jobs)
    if not earlier or len(before) > len(now) or not any(map(_is_seed, (*earlier[0], *sweep.jobs[0]))):
        return sweep
    templates = list(now.values())

    @cache
    def default_seed(variant: int) -> str:
        return str(compose(list(_without_seed(templates[variant])), sweep.loader).config["seed"])

    def identify(jobs: list[list[str]]) -> list[tuple[int, str]]:
        numbers = {variant: number for number, variant in enumerate(_variants(jobs))}
        variants = [numbers[_without_seed(job)] for job in jobs]
        return [(number, _seed(job) or default_seed(number)) for number, job in zip(variants, jobs, strict=True)]

    stored, asked = identify(earlier), identify(sweep.jobs)
    if asked[: len(stored)] == stored:
        return sweep
    known = set(stored)
    listed = stored + [job for job in asked if job not in known]
    jobs = [_with_seed(templates[variant], seed) for variant, seed in listed]
    return replace(sweep, jobs=jobs, swept=list(dict.fromkeys([*sweep.swept, "seed"])))


def _is_seed(line: str) -> bool:
    return line.lstrip("+").startswith("seed=")


def _seed(job: list[str]) -> str | None:
    return next((line.partition("=")[2] for line in job if _is_seed(line)), None)


def _without_seed(job: list[str]) -> tuple[str, ...]:
    return tuple(line for line in job if not _is_seed(line))


def _with_seed(job: list[str], seed: str) -> list[str]:
    return [f"seed={seed}" if _is_seed(line) else line for line in job] if _seed(job) else [*job, f"seed={seed}"]


def _variants(jobs: list[list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Return one job for each combination of the overrides other than the seed, in the order of the grid."""
    return {_without_seed(job): job for job in jobs}
