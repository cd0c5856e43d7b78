"""Hydra's own flags and features, compared with plain Hydra where it can say what is right."""

import importlib
import inspect as python_inspect
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support import TESTS, TINY, refuse, succeed, table, train

import runner
from runner.config import hydra_private
from runner.config.arguments import build_target
from runner.config.compose import compose
from runner.config.loader import BUILT_IN
from runner.config.multirun import plan_sweep
from runner.config.overrides import escaped, from_agent, parse, quote_overrides, value_of
from runner.config.search_path import Root
from runner.errors import UsageError
from runner.runs import migrate
from runner.runs.folder import RunFolder
from runner.runs.own_code import own_code

GLOBAL = "# @package _global_\n"
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick(reviews):
    return [*table(reviews), *TINY, "trainer.max_epochs=0"]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def shown(*arguments):
    return yaml.safe_load(succeed(*arguments).out)


def test_cfg_prints_the_part_that_is_asked_for():
    job = shown("--cfg", "seed=3")
    assert job == shown("seed=3", "--cfg") == shown("-c", "job", "seed=3") and job["seed"] == 3
    everything = shown("--cfg=all", "--resolve", "seed=3")
    assert everything.pop("hydra")["run"]["dir"].startswith("outputs/2") and everything == job
    assert list(shown("--cfg", "hydra")) == ["hydra"]
    assert succeed("--cfg", "job", "-p", "monitor").out.startswith("# @package monitor\nmetric:")
    assert shown("--cfg", "job", "--package", "optim.lr", "optim.lr=0.5") == 0.5


def test_an_own_variable_is_interpolated_and_shown_resolved_on_request():
    overrides = ["+size.width=8", "+twin=${size.width}", "model.hidden=${twin}"]
    assert shown("--cfg", "job", *overrides)["model"]["hidden"] == "${twin}"
    assert shown("--cfg", "job", "--resolve", *overrides)["model"]["hidden"] == 8
    assert compose(["+tag=a", "hydra.run.dir=runs/${tag}"]).folder == Path("runs/a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--cfg padding.max_lenght=5", "'padding.max_length'"),
        ("--cfg +widht=3", "widht is not a key"),
        ("--cfg +a.b=3 +a.c=3 seed=${a.b}", "Nothing reads a.c"),
        ("--cfg jbo", "invalid choice"),
        ("--cfg -m seed=0,1", "Give one value for seed"),
        ("--resolve", "only with --cfg"),
        ("--cfg -cn a -cn b", "given twice"),
        ("--cfg -cd nowhere", "no such folder"),
        ("--cfg -cn absent", "absent"),
        ("--cfg ~model.bidirectional", "would not switch"),
        ("--cfg ~optim.warmup=0.7", "is 0.1"),
        ("--cfg padding=[fixed,longest]", "one option"),
        ("--cfg logger=wandb +logger=csv", "logger=[wandb,csv]"),
        ("inspect hydra.verbose=true", "cannot apply"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    assert message in refuse(*arguments.split())


def test_removing_a_key_switches_it_off_and_keeps_it_in_the_record():
    config = shown("--cfg", "refresh=augment", "~trainer.gradient_clip_val", "~optim.warmup", "~refresh.transforms")
    assert (config["trainer"]["gradient_clip_val"], config["optim"]["warmup"]) == (None, 0)
    assert config["refresh"]["transforms"] == []
    assert list(compose(["data=web_mix", "~data.sources.c4"]).config["data"]["sources"]) == ["wikitext"]


def test_info_names_the_files_and_folders_in_use():
    write("extra/size/big.yaml", f"{GLOBAL}seed: 7")
    text = succeed("--info", "size=big", "optim.lr=0.1", "-cd", "extra").out
    assert all(part in text for part in ("size/big", "seed: 7", str(Path("extra").absolute()), "BasicSweeper"))
    assert "padding: fixed" in succeed("-i", "defaults-tree", "padding=fixed").out


def test_own_primary_configs_and_groups_compose_as_in_plain_hydra():
    write("cache/main.yaml", "defaults: [runner, {'db/engine@model.extras': [a, b]}, {size: big}, _self_]\nname: x")
    write("cache/size/big.yaml", f"{GLOBAL}seed: 7")
    write("cache/db/engine/a.yaml", "first: 1")
    write("cache/db/engine/b.yaml", "second: ${seed}")
    write("cache/db/engine/c.yaml", "third: 3")

    for overrides in ([], ["db/engine@model.extras=[b,c]", "~size"]):
        ours = compose(overrides, root=Root.of("main.yaml", "cache", [])).config
        with hydra.initialize_config_dir(str(Path("cache").absolute()), version_base="1.3"):
            plain = hydra.compose("main", [*overrides, f"hydra.searchpath=['file://{BUILT_IN}']"])
        assert (ours["seed"], ours["name"]) == (plain.seed, plain.name)
        assert ours["model"] == OmegaConf.to_container(plain.model, resolve=True)
    write("cache/short.yaml", "optim: {lr: 0.1}")
    assert "defaults: [runner, _self_]" in refuse("--cfg", "-cp", "cache", "-cn", "short")


def test_several_loggers_keep_their_own_keys():
    write("conf/logger/mine.yaml", "defaults: [wandb, _self_]\nproject: p")
    config = compose(["logger=[mine,none]", "logger.mine.group=g"]).config
    assert list(config["logger"]) == config["choice"]["logger"] == ["mine", "none"]
    write("conf/sizes/a.yaml", "a: 1")
    write("conf/sizes/b.yaml", "b: 2")
    write("conf/experiment/both.yaml", GLOBAL + "defaults: [{/sizes: [a, b]}]")
    assert compose(["experiment=both"]).config["sizes"] == {"a": 1, "b": 2}
    assert compose(["experiment=both", "sizes=b"]).config["sizes"] == {"b": 2}
    assert "sizes" not in compose(["experiment=both", "~sizes"]).config
    assert config["logger"]["mine"] == compose(["logger=mine", "logger.group=g"]).config["logger"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("samples: {count: 3}", "only language models"),
        ("refresh: {every_n_epochs: 2}", "no refresh.transforms"),
        ("hydra: {job: {chdir: true}}", "hydra.job.chdir cannot apply"),
        ("defaults: [{override /hydra/job_logging: default}]", "hydra.job_logging cannot apply"),
        ("widht: 3", "widht is not a key"),
    ],
)
def test_a_key_in_an_own_file_is_refused_as_on_the_command_line(quick, text, message):
    write("conf/experiment/mine.yaml", GLOBAL + text)
    assert message in refuse("inspect", *quick, "experiment=mine")


def test_glob_leaves_out_what_options_share():
    assert plan_sweep(quote_overrides(["padding=glob(*,exclude=p*)"], sweep=True)).jobs == [
        ["padding=bucketed"],
        ["padding=fixed"],
        ["padding=longest"],
    ]


@pytest.mark.slow
def test_a_file_starts_a_sweep_that_keeps_its_root_variables_and_callbacks(quick, tmp_path):
    callbacks = f"callbacks: {{diary: {{_target_: hydra_parts.Diary, file: {tmp_path / 'diary'}}}}}"
    write("own/main.yaml", f"defaults: [runner, _self_]\nwidth: 4\nhydra:\n  mode: MULTIRUN\n  {callbacks}")
    overrides = ["width=4,6", "model.hidden=${width}", r"name=\${kept}", "hydra.sweep.dir=sweep"]
    succeed("-cp", "own", "-cn", "main", *quick, *overrides)
    job = ["job_start:0", "job_end:COMPLETED"]
    assert Path("diary").read_text().split() == ["multirun_start", *job, *job, "multirun_end"]
    shutil.rmtree("sweep/1")
    succeed("resume", "sweep")
    configs = [RunFolder(f"sweep/{number}").config() for number in (0, 1)]
    assert [(each["model"]["hidden"], each["name"]) for each in configs] == [(4, "${kept}"), (6, "${kept}")]


def test_callbacks_surround_a_run_and_its_resume(quick):
    write("conf/experiment/mine.yaml", GLOBAL + "hydra: {sweeper: {params: {seed: '0,1'}}}")
    callback = "+hydra.callbacks.diary={_target_:hydra_parts.Diary,file:diary}"
    assert "does not use hydra.sweeper" in succeed(*quick, "experiment=mine", callback, "hydra.run.dir=run").err
    succeed("resume", "run", "name=again")
    assert Path("diary").read_text().split() == ["run_start", "job_start:0", "job_end:COMPLETED", "run_end"] * 2


def test_a_runs_config_runs_again_with_a_key_changed(quick):
    first = train("first", *quick, "trainer.max_epochs=1", r"name=\${kept}")
    again = ["--config-path", "first", "--config-name", "config"]
    same = train("same", *again)
    assert same.config() == first.config() and same.results()["weights/digest"] == first.results()["weights/digest"]
    succeed(*again, "optim.lr=0.1")
    (changed,) = Path("outputs").iterdir()
    assert RunFolder(changed).config() == first.config() | {"optim": first.config()["optim"] | {"lr": 0.1}}
    assert "spelled out" in refuse(*again, "padding=fixed")
    assert "--config-name config" in refuse(*again[:2])


def test_a_config_of_format_1_gains_no_new_default():
    file = min(each for each in (TESTS / "format_1").rglob("config.yaml") if each.parent.name != "model")
    saved = migrate.config(yaml.safe_load(file.read_text()))
    config = shown("--cfg", "-cp", file.parent, "-cn", "config", "seed=9")
    assert config.keys() == saved.keys()
    assert (config["seed"], config["optim"], config["choice"]) == (9, saved["optim"], saved["choice"])


@pytest.mark.parametrize("extra", [{}, {"_recursive_": False}])
def test_nested_targets_give_what_hydras_instantiate_gives(extra):
    fraction = {"_target_": "fractions.Fraction", "_args_": [1, 3]}
    inner = {"_target_": "hydra_parts.collect", "_args_": [fraction], "raw": fraction, **extra}
    values = {
        "_target_": "hydra_parts.collect",
        "listed": [inner, {"deep": {"_target_": "fractions.Fraction.from_float", "f": 0.5}}],
        "later": {"_target_": "fractions.Fraction", "_partial_": True, "denominator": 4},
    }
    ours, theirs = build_target(values, "model")[1], hydra.utils.instantiate(values, _convert_="all")[1]
    assert ours["listed"] == theirs["listed"] and ours["later"](3) == theirs["later"](3)


def test_a_parameter_that_asks_for_a_dict_gets_its_target_unbuilt():
    recipe = {"_target_": "fractions.Fraction"}
    assert build_target({"_target_": "hydra_parts.keep", "recipe": recipe}, "model") == recipe


@pytest.mark.parametrize(("stored", "expected"), [({}, {"_target_": "fractions.Fraction"}), ({"format": 2}, 0)])
def test_own_code_of_format_1_gets_a_nested_target_unbuilt(stored, expected):
    config = stored | {"model": {"_target_": "hydra_parts.collect", "part": {"_target_": "fractions.Fraction"}}}
    model = {key: value for key, value in migrate.config(config)["model"].items() if key != "ignore_own_training"}
    assert build_target(model, "model") == ((), {"part": expected})


def test_the_module_of_a_nested_method_is_hashed():
    part = {"_target_": "fractions.Fraction.from_float", "f": 0.5}
    config = {"model": {"_target_": "hydra_parts.collect", "part": part}}
    build_target(config["model"], "model")
    assert list(own_code(config)) == ["code/fractions", "code/hydra_parts"]


def test_the_module_of_a_metric_for_outputs_is_hashed():
    importlib.import_module("hydra_parts")
    assert list(own_code({"generate": {"metrics": {"mine": "hydra_parts.collect"}}})) == ["code/hydra_parts"]


def test_a_model_of_nested_targets_is_seeded_checked_and_needs_trust(reviews):

    model = [
        "model._target_=hydra_parts.Net",
        "model.body={_target_:torch.nn.Sequential,_args_:[{_target_:torch.nn.Linear,in_features:4,out_features:3}]}",
        "model.make_head={_target_:torch.nn.Linear,_partial_:true,_args_:[3]}",
        "logger=none",
        "trainer.max_epochs=0",
    ]
    first, second = (train(name, *table(reviews), *model).results() for name in "ab")
    assert first["weights/digest"] == second["weights/digest"] and "code/hydra_parts" in first
    assert "model.make_head.bias" in refuse("--cfg", *model, "model.make_head.bais=false")
    with pytest.raises(UsageError, match="trust"):
        runner.load("a")
    assert len(runner.load("a", trust_code=True).predict(["good"])) == 1


def test_bash_completes_options_and_keys(monkeypatch):
    python = shlex.quote(sys.executable)
    script = f"""{succeed("-sc", "install=bash").out}
COMP_LINE='python -m runner inspect padding=f'; COMP_POINT=${{#COMP_LINE}}; COMP_WORDS=({python})
_runner_complete; echo "${{COMPREPLY[@]}}"
"""
    environment = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True) == "padding=fixed\n"
    monkeypatch.setenv("COMP_LINE", "python -m runner -m model=transformer model.hea")
    assert succeed("-sc", "query=bash").out.split() == ["model.head_hidden=", "model.heads="]


def test_a_sweep_agents_arguments_are_overrides():
    config = shown(
        "--cfg", "--optim.lr=1e-05", "--padding=longest", "--padding.mask=False", "--padding.max_length=None"
    )
    assert config == shown("--cfg", "optim.lr=1e-5", "padding=longest", "padding.mask=false", "padding.max_length=null")


@pytest.mark.parametrize("typed", ["{négatif: 2, très bon: 0.5}", "{'négatif':2,\"très bon\":0.5}"])
def test_a_mapping_takes_any_key_also_in_a_sweep(typed):
    (job, _) = plan_sweep(quote_overrides([f"data.class_weights={typed}", "seed=0,1"], sweep=True)).jobs
    assert compose(job).config["data"]["class_weights"] == {"négatif": 2, "très bon": 0.5}


TEXTS = st.text("ab1 =é語()[]{}~,:'\"\\*?#%$-_./", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS | st.integers(), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.lists(VALUES, max_size=3) | st.dictionaries(TEXTS, VALUES, max_size=3))
def test_any_python_list_or_dict_arrives_as_it_was(value):
    (line,) = quote_overrides([from_agent(f"--a.b={value!r}")], sweep=False)
    assert value_of(parse(line)) == value


@seeded
@given(TEXTS, st.booleans())
def test_any_override_is_refused_or_can_be_read_and_quoted_again(text, sweep):
    for typed in (text, f"[{text}]", f"{{{text}}}", f"{{{text}:{text}}}"):
        try:
            lines = quote_overrides([f"a.b={typed}"], sweep)
        except UsageError:
            continue
        assert parse(lines[0]).key_or_group == "a.b" and quote_overrides(lines, sweep) == lines


@seeded
@given(st.lists(st.sampled_from(["${", "}", "\\", "a", "$"]), max_size=6).map("".join))
def test_an_escaped_text_resolves_to_itself(text):
    assert OmegaConf.create({"key": escaped(text)}).key == text


def test_hydras_private_names_are_where_we_expect_them_and_in_one_file():
    expected = {
        "_load_single_config": ["self", "default", "repo"],
        "_compose_config_from_defaults_list": ["self", "defaults", "repo"],
        "_parse_overrides_and_create_caching_repo": ["self", "config_name", "overrides"],
    }
    for name, parameters in expected.items():
        assert list(python_inspect.signature(getattr(hydra_private.ConfigLoaderImpl, name)).parameters) == parameters
    assert callable(hydra_private.DefaultCompletionPlugin._query)
    sources = (TESTS.parent / "runner").rglob("*.py")
    assert [file.name for file in sources if "hydra._" in file.read_text(encoding="utf-8")] == ["hydra_private.py"]


def test_composing_is_the_first_thing_that_a_process_may_do():
    script = "from runner.config.compose import compose; print(compose(['seed=4']).config['seed'])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=TESTS.parent, text=True) == "4\n"


def test_an_experiment_without_its_package_line_is_told_so():
    write("conf/experiment/mine.yaml", "optim: {lr: 0.5}\n")
    assert GLOBAL.strip() in refuse("--cfg", "experiment=mine")
