"""The W&B workspace, with no server: saving and logging in are replaced."""

import json
import sys
from types import SimpleNamespace

import pytest

from runner.commands.workspace import build, main
from runner.errors import RunError, UsageError


@pytest.fixture(autouse=True)
def account(monkeypatch):
    """A logged-in user, whose workspaces land in `saved`."""
    spaces = pytest.importorskip("wandb_workspaces.workspaces")
    saved = []
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    monkeypatch.delenv("WANDB_PROJECT", raising=False)
    monkeypatch.setattr("wandb.login", lambda **_: True)
    monkeypatch.setattr("wandb.Api", lambda: SimpleNamespace(default_entity="team"))
    monkeypatch.setattr(spaces.Workspace, "save", lambda self: saved.append(self) or SimpleNamespace(url="the-link"))
    return saved


@pytest.fixture
def online(monkeypatch):
    """Only the command believes it: W&B itself stays offline."""
    monkeypatch.setattr("runner.commands.workspace.os", SimpleNamespace(environ={}))


def test_the_view_that_would_be_sent_plots_epochs_and_groups_by_variant():
    view = build("team", "study", "runner", "wer")._to_model().spec.section
    panels = [panel.config for section in view.panel_bank_config.sections for panel in section.panels]
    curves = [each for each in panels if type(each).__name__ == "LinePlotConfig"]
    assert {each.metrics[0] for each in curves} >= {"val/wer", "val/loss", "train/loss", "padding/share"}
    assert {(each.x_axis, each.group_by) for each in curves} == {("progress/epoch", "variant.value")}
    assert view.settings.x_axis == "progress/epoch"
    assert [(key.section, key.name.removesuffix(".value")) for key in view.run_sets[0].grouping] == [
        ("config", "variant")
    ]


def test_a_dry_run_prints_the_panels_and_saves_nothing(account, online, capsys):
    assert main(["--dry-run", "--entity", "us", "--project", "study", "--metric", "val/rmsle"]) == 0
    printed = capsys.readouterr().out
    assert "us/study" in printed and "BarPlot: test/rmsle" in printed and not account


def test_a_search_gets_a_parallel_coordinates_panel_of_its_own_keys(account, online, tmp_path):
    with pytest.raises(UsageError, match="holds no search.json"):
        main(["--search", str(tmp_path)])
    space = {"optim.lr": {"low": 1e-4, "high": 1, "log": True}, "model.hidden": {"choices": [8, 16]}}
    (tmp_path / "search.json").write_text(json.dumps({"format": 3, "metric": "val/f1", "space": space}))
    main(["--search", str(tmp_path)])
    sections = account[0]._to_model().spec.section.panel_bank_config.sections
    plot, _ = next(section.panels for section in sections if section.name == "Search")
    assert [(column.accessor, bool(column.log)) for column in plot.config.columns] == [
        ("config:optim.value.lr", True),
        ("config:model.value.hidden", False),
        ("summary:val/f1", False),
    ]


def test_saves_under_the_default_entity_and_prints_the_link(account, online, capsys):
    assert main([]) == 0
    assert [(each.entity, each.project) for each in account] == [("team", "runner")]
    assert capsys.readouterr().out == "the-link\n"


def test_offline_mode_is_respected():
    with pytest.raises(UsageError, match="WANDB_MODE is offline"):
        main([])


def test_without_a_login_it_says_how_to_get_one(online, monkeypatch):
    monkeypatch.setattr("wandb.login", lambda **_: False)
    with pytest.raises(UsageError, match="wandb login"):
        main([])


def test_a_servers_refusal_is_a_short_message(online, monkeypatch):
    import wandb

    def refuse(self):
        raise wandb.errors.CommError("no such project")

    monkeypatch.setattr("wandb_workspaces.workspaces.Workspace.save", refuse)
    with pytest.raises(RunError, match="no such project"):
        main([])


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name=name.partition(".")[0])

    monkeypatch.setattr(sys.modules["runner.errors"], "importlib", SimpleNamespace(import_module=missing))
    with pytest.raises(UsageError, match=r"pip install .*\[workspace\]"):
        main(["--dry-run"])
