"""search=halving: rounds of trials that are cut at each rung, and then the finalists again on new seeds.

search.json is the search's whole state. It is written when a round has been drawn and when a rung has been scored, and
what comes next follows from it alone, so a search that is stopped anywhere goes on as it would have.
"""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from runner.analysis.settings import settings_of
from runner.config.compose import compose
from runner.config.multirun import Sweep
from runner.config.search_space import SearchPlan
from runner.console import notice
from runner.errors import RunError, UsageError, import_extra, require
from runner.launch import sampling
from runner.launch.spec import RunSpec
from runner.runs.atomic import remove, write_text
from runner.runs.folder import BEST_CONFIG, SEARCH_FILE, RunFolder, read_versioned, to_json
from runner.runs.migrate import stamped
from runner.training.settings import Checkpointing, Monitor

if TYPE_CHECKING:
    from runner.analysis.comparison import Comparison

# Runs the jobs, given as their overrides by their folders' names, up to a share of their length. The text tells this
# call from all the others of the search.
RunJobs = Callable[[dict[str, list[str]], float | None, str], None]

_ROUND = 27  # trials that compete with each other; a later round learns from the earlier ones
_FIRST_TIMED_ROUND = 3  # just enough to see how long a trial takes
_ENDED = ("finished", "pruned", "failed")


@dataclass
class Trial:
    folder: str
    round: int
    values: dict[str, Any]
    status: str = "waiting"  # for its next rung, or else one of _ENDED
    scores: list[float | None] = field(default_factory=list)  # the best so far, at each rung that it has reached
    losses: list[float | None] = field(default_factory=list)  # which break ties
    steps: int = 0


class Search:
    def __init__(self, sweep: Sweep, plan: SearchPlan) -> None:
        self.sweep, self.plan, self.settings = sweep, plan, plan.settings
        require(
            int(import_extra("optuna", "search").__version__.partition(".")[0]) >= 5,
            "A search needs Optuna 5, and hydra-optuna-sweeper keeps an older one. In runner's checkout, run: "
            "pip uninstall hydra-optuna-sweeper && pip install '.[search]'",
        )
        self.file = sweep.folder / SEARCH_FILE
        self.design = {"rungs": self.settings.rungs, "space": {key: each.as_dict() for key, each in plan.space.items()}}
        stored: dict[str, Any] = read_versioned(self.file) if self.file.is_file() else self.design
        require(
            all(stored[key] == value for key, value in self.design.items()),
            f"{sweep.folder} holds a search with other ranges, choices or cuts. Set another hydra.sweep.dir.",
        )
        self.trials = [Trial(**trial) for trial in stored.get("trials", [])]
        self.monitor = Monitor(metric=stored.get("metric"), mode=stored.get("mode"))
        self.record: dict[str, Any] = stored
        self._began = time.monotonic()
        self.comparison: Comparison | None = None  # of the confirming runs
        self.start = self._starting_config()
        config = compose(self.start, sweep.loader).config
        require(
            not config.get("fork_from") or not self.settings.cuts,
            "A search cuts at shares of a whole run, and a fork starts in the middle of one. Set search.cuts=0, or "
            "start the trials with init_from.",
        )
        self.seed = config["seed"]

    def _starting_config(self) -> list[str]:
        """The searched keys keep their defaults. If one has none, as model.name may not, each takes its first value."""
        with contextlib.suppress(UsageError):
            RunSpec.build(compose(self.plan.fixed, self.sweep.loader))
            return self.plan.fixed
        return self.sweep.examples[0]

    def examples(self) -> list[list[str]]:
        """Return the jobs to check beforehand. The first is that of folder 0, if there is one already."""
        return [*(self.plan.overrides(trial.values) for trial in self.trials[:1]), *self.sweep.examples, self.start]

    def run(self, run_jobs: RunJobs) -> None:
        self._began = time.monotonic() - self.record.get("seconds", 0)
        while self._waiting() or self._draw_round():
            self._climb_a_rung(run_jobs)
        finished = sorted((trial for trial in self.trials if trial.status == "finished"), key=self._merit, reverse=True)
        best, confirmed = self._confirm(finished[: self.settings.finalists], run_jobs)
        write_text(self.sweep.folder / BEST_CONFIG, self._folder(best.folder).config_file.read_text(encoding="utf-8"))
        edges = {key: self.plan.space[key].edge(value) for key, value in best.values.items()}
        self._save(
            best=best.values,
            best_trial=best.folder,
            importance=sampling.importance(self.plan.space, self._ranked()),
            edges={key: edge for key, edge in edges.items() if edge},
            confirmed=confirmed,
        )

    def _draw_round(self) -> bool:
        """Add a round of trials, unless the budget or the space is used up."""
        settings, tried = self.settings, len(self.trials)
        room = (settings.trials or (math.inf if settings.max_minutes else _ROUND)) - tried
        if settings.max_minutes and not tried:
            room = min(room, _FIRST_TIMED_ROUND)
        elif settings.max_minutes:
            # A round ends with a whole run however small it is, so it gets no fewer trials than those that were timed.
            fitting = int(tried * (60 * settings.max_minutes / self._seconds() - 1))
            room = min(room, fitting if fitting >= tried / (self.trials[-1].round + 1) else 0)
        if room <= 0:
            return False
        count = math.ceil(room / max(1, room // _ROUND))
        drawn = sampling.draw(self.plan.space, self._ranked(), count, self.seed)
        if 0 < len(drawn) < count:
            notice(f"The ranges and choices give only {tried + len(drawn)} different trials.")
        number = self.trials[-1].round + 1 if tried else 0
        self.trials += [Trial(str(tried + place), number, values) for place, values in enumerate(drawn)]
        self._save()
        return bool(drawn)

    def _climb_a_rung(self, run_jobs: RunJobs) -> None:
        """Train the waiting trials to their next rung, and prune all but the best of them."""
        trials = self._waiting()
        share = self.settings.rungs[len(trials[0].scores)]
        notice(f"Search: {len(trials)} trial(s) train to {'their end' if share == 1 else f'{share:.0%} of their run'}.")
        jobs = {trial.folder: self.plan.overrides(trial.values) for trial in trials}
        reached = self._run(jobs, share, f"{trials[0].round}/{share}", run_jobs)
        if not reached and not any(trial.status == "finished" for trial in self.trials):
            if not (pruned := [trial for trial in self.trials if trial.status == "pruned"]):
                raise RunError("Every trial has failed. Mend the errors above, and resume the search.")
            max(pruned, key=self._merit).status = "waiting"
        self._settle_monitor()
        for trial in trials:
            if (results := reached.get(trial.folder)) is None:
                trial.status = "failed"
                continue
            trial.scores.append(results.get(str(self.monitor.metric)))
            trial.losses.append(results.get("val/loss"))
            trial.steps = results["progress/steps"]
        scored = sorted((trial for trial in trials if trial.folder in reached), key=self._merit, reverse=True)
        is_late = self.settings.max_minutes and self._seconds() > 60 * self.settings.max_minutes
        going_on = 0 if share == 1 else 1 if is_late else math.ceil(len(trials) / self.settings.reduction)
        for trial in scored[going_on:]:
            trial.status = reached[trial.folder]["status"]  # one that stopped early by itself has finished
            folder = self._folder(trial.folder)
            for surplus in folder.checkpoints[Checkpointing(**folder.config()["checkpoint"]).count(finished=True) :]:
                remove(surplus)
        self._save()

    def _run(self, jobs: dict[str, list[str]], share: float | None, name: str, run_jobs: RunJobs) -> dict[str, Any]:
        """Run those of the jobs that have not come as far as `share`, and return the results of all that then have.

        A job gets a second try, so that a kill from outside does not decide the search.
        """

        def has_reached(results: dict[str, Any]) -> bool:
            status = results.get("status")
            return status == "finished" or (status == "pruned" and results["search/share"] >= (share or 1))

        for attempt in range(3):
            results = {folder: self._results_when_idle(folder) for folder in jobs}
            behind = {folder: job for folder, job in jobs.items() if not has_reached(results[folder])}
            if behind and attempt < 2:
                run_jobs(behind, share, f"{name}/{attempt}")
        return {folder: results[folder] for folder in jobs if folder not in behind}

    def _results_when_idle(self, name: str) -> dict[str, Any]:
        """Submitted jobs outlive a search that is killed, so a resumed one may have to wait for them."""
        folder = self._folder(name)
        if folder.results().get("status") == "running":
            with folder.held(wait=True):
                pass
        return folder.results()

    def _settle_monitor(self) -> None:
        """Take the monitored score from the trials, and refuse to rank scores that do not measure the same."""
        runs = {trial.folder: self._folder(trial.folder).results() for trial in self.trials}
        runs = {name: results for name, results in runs.items() if "monitor" in results}
        one, first = next(iter(runs.items()))
        for other, results in runs.items():
            for key in ("monitor", "data/val_digest"):
                require(
                    results[key] == first[key],
                    f"Trials {one} and {other} cannot be ranked, since they differ in {key}. Search over keys that "
                    "keep the task and the validation rows. data.group holds a table's split while its columns change.",
                )
        is_per_token = first["monitor"] in ("val/loss", "val/perplexity") and any(
            "val/perplexity" in results or "val/wer" in results for results in runs.values()
        )
        require(
            not is_per_token or len({str(self._folder(name).config()["tokenizer"]) for name in runs}) == 1,
            f"{first['monitor']} is per token, so it cannot rank trials whose tokenizers differ. Keep one tokenizer, "
            "or choose a monitor.metric that does not count tokens.",
        )
        self.monitor = Monitor(metric=first["monitor"], mode=first["monitor/mode"])

    def _confirm(self, finalists: list[Trial], run_jobs: RunJobs) -> tuple[Trial, dict[str, Any] | None]:
        """Run the finalists and the starting config on new seeds. Return the finalist with the best mean on those."""
        from runner.analysis.comparison import compare

        seeds = [self.seed + 1 + number for number in range(self.settings.confirm_seeds)]
        if not seeds:
            return finalists[0], None
        arms = {"start": self.start} | {trial.folder: self.plan.overrides(trial.values) for trial in finalists}
        settings = {name: settings_of(compose(job, self.sweep.loader).config) for name, job in arms.items()}
        arm_of = {name: "start" if settings[name] == settings["start"] else name for name in arms}
        jobs = {
            f"confirm_{name}_seed{seed}": [*(line for line in job if not line.startswith("seed=")), f"seed={seed}"]
            for name, job in arms.items()
            if arm_of[name] == name
            for seed in seeds
        }
        notice(f"Search: the finalists and the starting config run on {len(seeds)} new seed(s).")
        reached = self._run(jobs, None, "confirming", run_jobs)
        folders = [self.sweep.folder / name for name in jobs if self._folder(name).exists()]
        comparison = compare(folders) if reached else None
        variants = {
            variant.runs[0].path.name.split("_")[1]: variant for variant in (comparison.variants if comparison else [])
        }
        by_rank = (trial for name in variants for trial in finalists if arm_of[trial.folder] == name)
        best = next(by_rank, finalists[0])
        confirmed: dict[str, Any] = {"seeds": seeds, "runs": list(jobs), "baseline": [], "verdict": "no verdict"}
        if comparison and "start" in variants:
            start = variants["start"].settings
            confirmed["baseline"] = [f"{key}={start[key]}" for key in comparison.axes if key in start]
            comparison = compare(folders, confirmed["baseline"])
            for contrast in comparison.contrasts:
                if contrast.variant.label == variants.get(best.folder, variants["start"]).label:
                    gap = contrast.difference
                    confirmed |= {"verdict": contrast.verdict, "in_words": contrast.in_words}
                    confirmed |= {"difference": gap.mean, "low": gap.low, "high": gap.high}
        self.comparison = comparison
        return best, confirmed | {"is_start": arm_of[best.folder] == "start"}

    def _merit(self, trial: Trial) -> tuple[float, ...]:
        """Rank a trial by how far it came, and then by its score there. A failed one comes last."""
        if trial.status == "failed" or not trial.scores:
            return (0,)
        scores = {"val/loss": trial.losses[-1], str(self.monitor.metric): trial.scores[-1]}
        return len(trial.scores), *self.monitor.merit(scores)

    def _ranked(self) -> sampling.Ranked:
        merits = [self._merit(trial) for trial in self.trials]
        places = [sum(other > merit for other in merits) for merit in merits]
        return [(trial.values, place) for trial, place in zip(self.trials, places, strict=True)]

    def _waiting(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status not in _ENDED]

    def _folder(self, name: str) -> RunFolder:
        return RunFolder(self.sweep.folder / name)

    def _seconds(self) -> float:
        return time.monotonic() - self._began

    def _save(self, **findings: Any) -> None:
        clock = {"seconds": self._seconds()} if self.settings.max_minutes else {}
        monitor = {"metric": self.monitor.metric, "mode": self.monitor.mode}
        trials = [asdict(trial) for trial in self.trials]
        self.record = stamped({**findings, **monitor, **self.design, **clock, "trials": trials})
        write_text(self.file, to_json(self.record, indent=2) + "\n")
