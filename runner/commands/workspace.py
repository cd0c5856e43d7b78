"""Save a W&B workspace with runner's panels: curves on progress/epoch, averaged over the seeds of each variant."""

import os
from typing import Any

from runner.commands.flags import Flags
from runner.console import printable
from runner.errors import RunError, UsageError, import_extra
from runner.runs.folder import AXIS

GROUP = "variant"
_CURVES = {
    "Training": ("train/loss", "train/lr", "train/grad_norm", "train/tokens", "refresh/items"),
    "Padding and speed": ("padding/share", "speed/real_tokens_per_s", "time/train_s"),
}


def build(entity: str, project: str, name: str, metric: str) -> Any:
    """Build the workspace without saving it. `metric` is a score without its split, such as auc."""
    spaces = import_extra("wandb_workspaces.workspaces", "workspace")
    panels = import_extra("wandb_workspaces.reports.v2", "workspace")
    averaged = {"groupby": panels.Config(GROUP), "groupby_aggfunc": "mean", "groupby_rangefunc": "stddev"}
    summary, scores = panels.SummaryMetric, list(dict.fromkeys([f"val/{metric}", "val/loss"]))

    def curves(keys: Any) -> list[Any]:
        return [panels.LinePlot(title=key, x=AXIS, y=[key], **averaged) for key in keys]

    def bars(*keys: str) -> list[Any]:
        return [panels.BarPlot(title=key, metrics=[summary(key)], **averaged) for key in keys]

    cost = panels.ScatterPlot(title="Quality against time", x=summary("time/train_s"), y=summary(scores[0]))
    sections = {
        "Validation": curves(scores),
        "Results": [*bars(scores[0], f"test/{metric}", "time/train_s", "memory/peak_mb"), cost],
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
        lines += [section.name, *(f"  {type(panel).__name__}: {panel.title}" for panel in section.panels)]
    return "\n".join(lines)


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
    parser.add_argument("--metric", default="auc", help="the score to plot beside the loss (default: %(default)s)")
    parser.add_argument("--dry-run", action="store_true", help="print the panels; needs no server and no account")
    options = parser.read(arguments)
    entity = options.entity or ("(your default entity)" if options.dry_run else "")
    try:
        workspace = build(entity, options.project, options.name, options.metric.removeprefix("val/"))
    except ValueError as error:
        raise UsageError(f"W&B does not accept --name {options.name}: {error}") from None
    print(printable(_describe(workspace) if options.dry_run else _save(workspace)))
    return 0
