"""What the numbers of a comparison do and do not show, in plain words."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from runner.analysis.contrasts import OTHER_ROWS, Contrast, Question
from runner.analysis.metric import Metric
from runner.analysis.records import Run
from runner.analysis.variants import Variant, varying
from runner.errors import some_names
from runner.runs.own_code import PREFIX
from runner.runs.same_run import REPEAT_KEYS

_HELD_OUT = ("data.limit", "data.val_size", "data.test_size", "data.folds", "data.group")
# A task that reports one of these has tokens for its targets, and so a loss per token.
_SCORES_OF_TOKENS = ("val/perplexity", "test/perplexity", "val/wer", "test/wer")


def about_simple_baselines(variants: Sequence[Variant], metric: Metric) -> Iterator[str]:
    """Say so if no variant, the first of which is the best, beats a simple answer."""
    beaten = {name for variant in variants for name, _, beats in variant.simple_baselines(metric) if beats}
    for name, theirs, _ in variants[0].simple_baselines(metric):
        if name not in beaten:
            best = variants[0].estimate(metric.key).mean
            yield f"No variant beats {name}: its {metric.key} is {theirs:.4g}, and the best variant's is {best:.4g}."


def about_code(runs: Sequence[Run]) -> Iterator[str]:
    """Name each version of runner, of a library or of the user's code that is not the same for all runs."""
    for key in sorted({key for run in runs for key in run.results if key.startswith((PREFIX, "version/", "commit"))}):
        counts = Counter(str(run.results[key]) for run in runs if run.results.get(key))
        if len(counts) > 1 and key.startswith(PREFIX):
            yield f"The module {key.removeprefix(PREFIX)} was edited between these runs, so they ran different code."
        elif len(counts) > 1:
            name = "the commit" if key == "commit" else f"the version of {key.removeprefix('version/')}"
            # Of a commit's 40 digits, the first tell it apart.
            found = [f"{re.sub(r'(?<=^[0-9a-f]{10})[0-9a-f]{30}', '', value)} in {n}" for value, n in counts.items()]
            yield (
                f"These runs ran different code: {name} is {some_names(found, 4)} of them. A difference or a spread "
                "may come from that. Run them all on one version to rule it out."
            )


def about_spread(variants: Sequence[Variant], question: Question) -> Iterator[str]:
    repeated = {
        key
        for index, key in enumerate(REPEAT_KEYS)
        for variant in variants
        if len({r.repeat[index] for r in variant.runs}) > 1
    }
    if question.rows and not repeated:
        yield (
            "A difference's interval answers: would these very models differ so on other rows like these? Whether "
            "training them again would repeat it takes more seeds."
        )
    elif question.rows and repeated == {"seed"}:
        yield (
            "A variant's interval is over its seeds, on these rows. A difference's interval answers: would it hold "
            "with new seeds and on other rows like these?"
        )
    elif not repeated:
        yield (
            "One run of each cannot show how much is noise. For intervals and verdicts, sweep seed=0,1,2,3,4, or "
            "judge these very models on their test rows with --rows."
        )
    elif repeated == {"seed"}:
        yield (
            "The runs are seeds on one split: their spread measures training noise, not the luck of the split. An "
            "interval answers: would this hold with new seeds, on the same rows? --rows counts the rows' luck too."
        )
    else:
        yield (
            f"The runs differ in {' and '.join(key for key in REPEAT_KEYS if key in repeated)}: their spread measures "
            f"the luck of the split as well as training noise. {'Folds' if 'data.fold' in repeated else 'Splits'} "
            "share training rows, so the intervals and p-values are widened by Nadeau and Bengio's correction."
        )


def about_scores(variants: Sequence[Variant], metric: Metric) -> Iterator[str]:
    runs = [run for variant in variants for run in variant.runs]
    keys = varying(runs)
    if any(run.on_sample for run in runs):
        which = "These" if all(run.on_sample for run in runs) else "Some"
        yield f"{which} runs used the built-in sample, not the real data."
    scored_on = {run.scored_on(metric.key) for run in runs}
    if len({run.data for run in runs}) > 1 and (None in scored_on or len(scored_on) > len({run.split for run in runs})):
        yield "The variants read different data. Ranks and differences across data sets do not compare like with like."
    elif causes := _held_out_differences(variants, keys):
        yield (
            f"The variants are scored on different held-out rows ({', '.join(causes)}), "
            "so a difference may come from the rows and not from the model."
        )
    per_token = any(key in run.results for run in runs for key in _SCORES_OF_TOKENS)
    is_loss = metric.key.endswith(("/loss", "/perplexity"))
    if per_token and is_loss and any(key.partition(".")[0] == "tokenizer" for key in keys):
        yield "The tokenizers differ. Loss and perplexity are per token, so they cannot be compared across tokenizers."
    if len({str(run.results.get("monitor")) for run in runs}) > 1:
        yield f"The runs chose their best checkpoints by different scores. This compares {metric.key}."
    if metric.mode is None:
        yield f"Nothing says whether a higher {metric.key} is better. The highest comes first."
    if metric.key.startswith("val/"):
        yield "The validation rows also picked each run's checkpoint, so a validation score is somewhat too hopeful."
    if metric.key.startswith("test/") and len(variants) > 1:
        yield "Choosing a variant by its test score makes that score too hopeful."


def _held_out_differences(variants: Sequence[Variant], keys: Sequence[str]) -> list[str]:
    causes = [key for key in _HELD_OUT if key in keys]
    if len({frozenset(run.split for run in variant.runs) for variant in variants}) > 1:
        causes.append("other folds or split seeds")
    refreshed = " ".join(variant.settings.get("refresh.splits", "") for variant in variants)
    if ("val" in refreshed or "test" in refreshed) and any(key.startswith("refresh") for key in keys):
        causes.append("refresh.splits")
    # A user's own source may choose its rows by keys that are not known here.
    sizes: dict[tuple, set] = {}
    for run in (run for variant in variants for run in variant.runs):
        sizes.setdefault(run.split, set()).add((run.number("data/val_rows"), run.number("data/test_rows")))
    return causes or (["their counts differ"] if any(len(counts) > 1 for counts in sizes.values()) else [])


def about_names(runs: Sequence[Run], axes: Sequence[str]) -> Iterator[str]:
    """Name the settings that differ beside the axes.

    They may follow from an option, or from a file that was edited between two launches.
    """
    named = {axis.partition(".")[0] for axis in axes}
    keys = varying(runs)
    changed_options = {key for key in keys if "." not in key}
    groups = ((key, key.partition(".")[0]) for key in keys)
    unnamed = [key for key, group in groups if group not in named and (key == group or group not in changed_options)]
    if unnamed:
        yield f"Along with {', '.join(axes)}, these differ too: {some_names(unnamed, 8)}."


def about_contrasts(
    others: Sequence[Variant], contrasts: Sequence[Contrast], free: Sequence[str], question: Question
) -> Iterator[str]:
    """Explain the verdicts.

    `others` are the variants that are not a baseline, and `free` the varying keys that --baseline does not name.
    """
    if mixed := [key for key in free if any(_differ(contrast, key) for contrast in contrasts)]:
        yield f"Some variants differ from their baseline in {', '.join(mixed)} too, which may be the cause."
    if alone := [variant.label for variant in others if all(contrast.variant is not variant for contrast in contrasts)]:
        yield (
            f"No finished baseline has the other settings of: {'; '.join(alone)}. "
            "To compare everything with one variant, repeat --baseline for each of its keys."
        )
    if any(contrast.difference.n < len(side.runs) for contrast in contrasts for side in contrast.sides):
        yield "A difference uses only the seeds and folds that both sides have, so it may not equal the gap in means."
    if (tests := sum(contrast.p is not None for contrast in contrasts) * question.metrics) > 1:
        yield (
            f"Verdicts follow p, which is Holm-corrected for {tests} comparisons. The intervals are not corrected: "
            "one can miss zero and still get no 'better' or 'worse'."
        )
    if any(contrast.obstacle == OTHER_ROWS for contrast in contrasts):
        yield (
            "Runs that were scored on different rows or texts get no verdict. If transforms changed the validation "
            "texts, compare a test score with --metric. A table's split follows its input columns: to hold it while "
            "they change, give every run the same data.group, such as the id or the text column."
        )
    if question.margin is None and any(contrast.verdict == "cannot tell" for contrast in contrasts):
        yield "'Cannot tell' does not mean equal. --margin X tests whether two variants are the same within X."


def _differ(contrast: Contrast, key: str) -> bool:
    """Tell whether the two sides differ in this key, unless it is part of an option that differs anyway."""
    one, other = (side.settings for side in contrast.sides)
    group = key.partition(".")[0]
    return one.get(key) != other.get(key) and (group == key or one.get(group) == other.get(group))
