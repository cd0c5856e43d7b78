"""Save a W&B workspace with runner's panels: curves on progress/epoch, averaged over the seeds of each variant."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.commands.flags import Flags
from runner.console import printable
from runner.errors import RunError, UsageError, import_extra
from runner.runs.folder import AXIS, SEARCH_FILE, read_versioned

GROUP = "variant"
_CURVES = {
    "Training": ("train/loss", "train/lr", "train/grad_norm", "train/tokens", "refresh/items"),
    "Padding and speed": ("padding/share", "speed/real_tokens_per_s", "time/train_s"),
}
_USUAL_SPACE: dict[str, dict] = {"optim.lr": {"log": True}, "optim.weight_decay": {}, "model.dropout": {}}


def build(entity: str, project: str, name: str, metric: str, space: Mapping[str, dict] = _USUAL_SPACE) -> Any:
    """Build the workspace without saving it. `metric` is a score without its split, such as auc.

    `space` has the keys of a search, as search.json has them.
    """
    spaces = import_extra("wandb_workspaces.workspaces", "workspace")
    panels = import_extra("wandb_workspaces.reports.v2", "workspace")
    averaged = {"groupby": panels.Config(GROUP), "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    summary, scores = panels.SummaryMetric, list(dict.fromkeys([f"val/{metric}", "val/loss"]))

    def curves(keys: Any) -> list[Any]:
        return [panels.LinePlot(title=key, x=AXIS, y=[key], **averaged) for key in keys]

    def bars(*keys: str) -> list[Any]:
        return [panels.BarPlot(title=key, metrics=[summary(key)], **averaged) for key in keys]

    cost = panels.ScatterPlot(title="Quality against time", x=summary("time/train_s"), y=summary(scores[0]))
    column = panels.ParallelCoordinatesPlotColumn
    axes = [column(metric=panels.Config(key), log=bool(values.get("log"))) for key, values in space.items()]
    settings = panels.ParallelCoordinatesPlot(
        title=f"{', '.join(space)} and {scores[0]}", columns=[*axes, column(metric=summary(scores[0]))]
    )
    sections = {
        "Validation": curves(scores),
        "Results": [*bars(scores[0], f"test/{metric}", "time/train_s", "memory/peak_mb"), cost],
        "Comparison": [panels.WeavePanelSummaryTable(table_name="verdicts")],
        "Search": [settings, panels.WeavePanelSummaryTable(table_name="importance")],
        **{title: curves(keys) for title, keys in _CURVES.items()},
    }
    return spaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[spaces.Section(name=title, panels=own, is_open=True) for title, own in sections.items()],
        settings=spaces.WorkspaceSettings(x_axis=AXIS, max_runs=50),
        runset_settings=spaces.RunsetSettings(groupby=[spaces.Config(GROUP)]),
    )


def _describe(workspace: Any) -> str:
    lines = [
        f"Workspace '{workspace.name}' in {workspace.entity}/{workspace.project}",
        f"x axis: {workspace.settings.x_axis}; runs grouped by: {workspace.runset_settings.groupby[0].name}",
    ]
    for section in workspace.sections:
        lines += [section.name, *(f"  {type(panel).__name__}: {_title(panel)}" for panel in section.panels)]
    return "\n".join(lines)


def _title(panel: Any) -> str:
    return getattr(panel, "title", None) or panel.table_name


def _save(workspace: Any) -> str:
    import wandb

    if (mode := os.environ.get("WANDB_MODE")) in ("offline", "dryrun", "disabled"):
        raise UsageError(f"A workspace is saved on W&B's server, and WANDB_MODE is {mode}. Unset it, or add --dry-run.")
    if not wandb.login(prompt=False, verify=False):
        raise UsageError("A workspace is saved on W&B's server. Run `wandb login` first, or add --dry-run.")
    try:
        workspace.entity = workspace.entity or wandb.Api().default_entity or ""
        if not workspace.entity:
            raise UsageError("Your W&B account has no default team. Give --entity.")
        return workspace.save().url
    except wandb.Error as error:
        raise RunError(f"W&B did not save the workspace in {workspace.project}: {error}") from None


def main(arguments: list[str]) -> int:
    parser = Flags("workspace", __doc__)
    parser.add_argument("--project", default=os.environ.get("WANDB_PROJECT") or "runner", help="default: %(default)s")
    parser.add_argument("--entity", default=os.environ.get("WANDB_ENTITY", ""), help="default: your account's")
    parser.add_argument("--name", default="runner", help="of the saved view (default: %(default)s)")
    parser.add_argument("--metric", help="the score to plot beside the loss (default: the search's, or auc)")
    parser.add_argument("--search", type=Path, metavar="DIR", help="a search, whose keys are to be plotted")
    parser.add_argument("--dry-run", action="store_true", help="print the panels; needs no server and no account")
    options = parser.read(arguments)
    entity = options.entity or ("(your default entity)" if options.dry_run else "")
    search: dict[str, Any] = {"space": _USUAL_SPACE}
    if options.search:
        if not (file := options.search.expanduser() / SEARCH_FILE).is_file():
            raise UsageError(f"--search {options.search} holds no {SEARCH_FILE}. Give the folder of a search=halving.")
        search = read_versioned(file)
    metric = (options.metric or search.get("metric") or "auc").removeprefix("val/")
    try:
        workspace = build(entity, options.project, options.name, metric, search["space"])
    except ValueError as error:
        raise UsageError(f"W&B does not accept --name {options.name}: {error}") from None
    print(printable(_describe(workspace) if options.dry_run else _save(workspace)))
    return 0
