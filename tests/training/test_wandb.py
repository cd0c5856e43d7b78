import json
import re
import signal
import threading
import time
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest
import wandb
from pytorch_lightning.loggers import WandbLogger
from rank_support import assert_same_run, wandb_records
from support import TINY, refuse, run, succeed, table, train

from runner.analysis.comparison import compare
from runner.data.transforms.apply import TransformError
from runner.runs.folder import RunFolder, flatten
from runner.training.loggers import AnyLightningLogger, Loggers, RunIdentity, Wandb

KEY, HUB_TOKEN = "5eC7e7" * 6 + "abcd", "hf_" + "Zx9" * 11


def brief(reviews):
    return [
        *table(reviews),
        *(each for each in TINY if each != "logger=none"),
        "trainer.max_epochs=2",
        "padding.batch_size=16",
    ]


@pytest.fixture(autouse=True)
def own_wandb(monkeypatch, tmp_path):
    """W&B reads the environment once, when its service starts."""
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    for name in ("WANDB_API_KEY", "WANDB_DATA_DIR"):
        monkeypatch.delenv(name, raising=False)
    wandb.teardown()
    yield
    wandb.teardown()


class ReadBack:
    def __init__(self, folder):
        self.records = wandb_records(folder)
        self.run, self.summary = self.of("run")[0], {}
        self.config = dict(self.run["config"]["update"])
        for each in self.of("summary"):
            self.summary |= each.get("update", {})
        for each in self.of("config"):
            self.config |= each.get("update", {})

    def of(self, kind):
        return [each[kind] for each in self.records if each["type"] == kind]


def read_back(folder):
    runs = [ReadBack(each) for each in (folder / "wandb").glob("offline-run-*")]
    by_name = {each.run["display_name"]: each for each in runs}
    assert len(by_name) == len(runs)
    return by_name


def test_a_sweep_is_one_group_with_names_config_axis_and_summary(reviews, tmp_path):
    sweep = tmp_path / "study"
    # By this monitor the best validation is the first, so the summary cannot be the last point by chance.
    settings = [*brief(reviews), "monitor={metric:val/loss,mode:max}", "optim.lr=0.05", "logger.save_model=true"]
    settings.append("logger.upload_text=true")
    outcome = succeed("-m", *settings, "padding=fixed,bucketed", "seed=0,1", f"hydra.sweep.dir={sweep}")
    assert outcome.err.count("wandb sync") == 1 and f"{sweep}/wandb/offline-run-*" in outcome.err
    runs = read_back(sweep)
    assert {each.run["run_group"] for each in runs.values()} == {"study"}
    comparison = runs.pop("comparison")
    assert comparison.run["job_type"] == "comparison" and comparison.summary["comparison.nrows"] == 2
    (verdict,) = compare([sweep], ["padding=fixed"]).contrasts
    assert comparison.summary["verdict/padding=bucketed against padding=fixed"] == verdict.in_words
    name = "padding=bucketed against padding=fixed"
    gap = [comparison.summary[f"{key}/{name}"] for key in ("difference", "difference_low", "difference_high")]
    assert gap == pytest.approx([verdict.difference.mean, verdict.difference.low, verdict.difference.high])
    assert comparison.summary["verdicts.nrows"] == 1 and comparison.summary["baseline"] == "padding=fixed"
    assert "variant minus padding=fixed" in outcome.out
    names = [f"padding={padding} seed={seed}" for padding in ("fixed", "bucketed") for seed in (0, 1)]
    assert sorted(runs) == sorted(names)
    for number, name in enumerate(names):
        logged, folder = runs[name], RunFolder(sweep / str(number))
        config, results = logged.run["config"]["update"], folder.results()
        assert config.pop("variant") == results["variant"] and name.split()[0] in results["variant"].split()
        console = (folder.path / "console.log").read_text()
        assert console.count("Epoch 1 of 2") == 1 and "Epoch 1 of 2" in json.dumps(logged.of("output_logger"))
        assert config["optim"] == folder.config()["optim"] and config["data"]["path"] == Path(reviews).name
        assert logged.run["run_id"] == results["run_id"] and logged.of("exit")[0]["exit_code"] == 0
        assert [each["step_metric"] for each in logged.of("metric") if each.get("glob_name") == "*"] == [
            "progress/epoch"
        ]
        history = [each["item"] for each in logged.of("history") if "step" in each["item"]]
        assert [{key: value for key, value in each.items() if key[0] != "_"} for each in history] == folder.metrics()
        scores = {key: value for key, value in results.items() if key.startswith(("val/", "test/"))}
        assert scores.items() <= logged.summary.items()
        assert not any(key.startswith(("version/", "direction/", "data/", "cwd")) for key in logged.summary)
        metadata = flatten(logged.config, "")
        assert all(key in logged.summary or f"metadata.{key}" in metadata for key in results)
        assert logged.summary["val/loss"] == history[0]["val/loss"] != history[-1]["val/loss"]
        assert logged.summary["worst.nrows"] == results["data/test_rows"]
        files = [file for each in logged.of("artifact") for file in each["manifest"]["contents"]]
        assert {"model.safetensors", "worst.table.json"} <= {file["path"] for file in files}
        assert all(
            Path(file["local_path"]).is_relative_to(sweep) and Path(file["local_path"]).exists() for file in files
        )


@pytest.mark.slow
def test_three_paddings_give_three_folders_and_three_runs_with_no_account(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    settings = [
        "data=toxic",
        "data.origin=sample",
        "data.limit=300",
        "model.embedding=8",
        "model.hidden=8",
        "trainer.max_epochs=1",
    ]
    succeed("-m", *settings, "padding=fixed,longest,bucketed", f"hydra.sweep.dir={tmp_path}")
    assert len(list(tmp_path.glob("*/model"))) == 3
    runs = read_back(tmp_path)
    assert sorted(runs) == [f"padding={each} (synthetic sample)" for each in ("bucketed", "fixed", "longest")]
    assert not any(artifact["type"] == "model" for each in runs.values() for artifact in each.of("artifact"))


def uploaded(folder):
    """All that `wandb sync` would send: the records, and the files that they name, but not where those lie."""
    texts = [file.read_bytes().decode("latin-1") for file in folder.glob("wandb/offline-run-*/files/**/*.*")]
    for part in folder.glob("wandb/offline-run-*"):
        for record in ReadBack(part).records:
            for file in record.get("artifact", {}).get("manifest", {}).get("contents", []):
                texts.append(Path(file.pop("local_path")).read_bytes().decode("latin-1"))
            texts.append(json.dumps(record))
    return "\n".join(texts)


PLANTED, LABELLED = "zanzibarquux", "data=table data.text=text data.target=label"


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        (f"{LABELLED} refresh=augment refresh.workers=0", False),
        (LABELLED, True),
        (
            f"{LABELLED} refresh.transforms=[{{_target_:own_mishaps.fail_on_a_row}}] refresh.workers=0",
            False,
        ),
        ("data=seq2seq data.text=text data.target=label generate.max_length=3", False),
        ("data=text data.text=text samples.count=3", False),
    ],
)
def test_no_text_of_the_data_and_no_absolute_path_is_uploaded_unasked(tmp_path, settings, allowed):
    file, folder = tmp_path / "my rows.csv", tmp_path / "run"
    file.write_text("text,label\n" + "".join(f"{PLANTED} {PLANTED} {row},c{row % 2}\n" for row in range(60)))
    settings = [*settings.split(), f"data.path={file}", "trainer.max_epochs=2", "logger.save_model=true"]
    settings += ["refresh.every_n_epochs=1"] * ("fail" in str(settings)) + ["logger.upload_text=true"] * allowed
    outcome = None
    with pytest.raises(TransformError, match=PLANTED) if "fail_on_a_row" in str(settings) else nullcontext():
        outcome = succeed(*settings, "trainer.auto_steps=null", f"hydra.run.dir={folder}")
    assert any(PLANTED.encode() in each.read_bytes() for each in folder.glob("*.*"))
    sent = uploaded(folder)
    assert (PLANTED in sent) == allowed and "my rows.csv" in sent
    assert allowed or not (re.findall(f".{{0,60}}(?:{re.escape(str(tmp_path))}|{re.escape(str(Path.cwd()))})", sent))
    assert not outcome or "model.safetensors" in sent and ("weights alone" in outcome.err) == (not allowed)


def test_a_users_own_run_stays_open_and_ours_goes_online_beside_it(server, tmp_path):
    own = wandb.init(dir=tmp_path, settings=wandb.Settings(silent=True, console="off", finish_timeout=1))
    try:
        ours = Wandb(upload_timeout_s=1, connect_timeout_s=120)
        stock = AnyLightningLogger(key="logger", target=WandbLogger, arguments={}, in_run_folder=True)
        loggers = Loggers([ours, stock])
        with pytest.warns(UserWarning, match="already in progress"):
            loggers.start(RunIdentity("ours", "ours", "", tmp_path), {})
        assert not ours.native.offline
        ours.log_table("ragged", ["a"], [[1, 2]])  # after a failure, a service that nobody uses is ended
        server.down = True  # the stand-in takes no files
        loggers.finish({"progress/steps": 1}, 0)
        assert wandb.run is own
        own.log({"still": 1})
    finally:
        own.finish()


def test_a_models_upload_gets_time_by_its_size(server, tmp_path, monkeypatch):
    waits, logger = [], Wandb(save_model=True, upload_timeout_s=1, connect_timeout_s=120)
    monkeypatch.setattr(wandb.Run, "log_artifact", lambda *_: None)
    monkeypatch.setattr(wandb.Artifact, "wait", lambda self, timeout: waits.append(timeout))
    (tmp_path / "model.safetensors").write_bytes(bytes(5_000_000))
    logger.start(RunIdentity("ours", "ours", "", tmp_path), {})
    logger.log_model([tmp_path / "model.safetensors"], tmp_path)
    server.down = True  # the stand-in takes no files
    logger.finish({}, 0)
    assert waits == [11]


def test_tags_a_parent_and_how_a_run_ended_are_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "a, b")
    ends = {"pruned": 0, "interrupted": 128 + signal.SIGTERM, "ctrl-c": 128 + signal.SIGINT}
    for status, code in ends.items():
        logger = Loggers([Wandb(tags=["c"])])
        logger.start(RunIdentity(status, status, "", tmp_path), {})
        logger.finish({"status": status, "parent/run_id": "abc", "parent/name": "first"}, code)
    runs = read_back(tmp_path)
    assert [name for name in ends if any(each["type"] == "preempting" for each in runs[name].records)] == [
        "interrupted"
    ]
    last = runs["pruned"].of("run")[-1]
    assert (last["tags"], last["notes"]) == (["c", "a", "b"], "Starts from [first](abc).")


def test_an_agents_arguments_and_run_id_are_used(reviews, tmp_path, monkeypatch):
    parameters = tmp_path / "config-agent123.yaml"
    parameters.write_text("wandb_version: 1\noptim.lr: {value: 0.02}\n")
    agent = {"SWEEP_ID": "sweep1", "RUN_ID": "agent123", "SWEEP_PARAM_PATH": parameters, "PROJECT": "theirs"}
    for name, value in agent.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    reporter = "+callbacks.reporter._target_=own_loggers.Reporter"
    folder = train(tmp_path / "run", *brief(reviews), "--optim.lr=0.02", reporter)
    (logged,) = read_back(folder.path).values()
    assert logged.run["run_id"] == folder.results()["run_id"] == "agent123"
    assert (logged.run["sweep_id"], logged.run["project"]) == ("sweep1", "theirs")
    assert folder.config()["optim"]["lr"] == 0.02 and logged.summary["val/auc"] == folder.results()["val/auc"]
    own = [point["item"] for point in logged.of("history") if "own/epoch" in point["item"]]
    assert [(point["progress/epoch"], point["own/epoch"]) for point in own] == [(1, 0), (2, 1)]
    assert "Leave out -m" in refuse("-m", *brief(reviews), "seed=0,1", f"hydra.sweep.dir={tmp_path / 'sweep'}")


def test_the_parts_of_a_resumed_offline_run_are_marked_to_be_joined(reviews, tmp_path, monkeypatch):
    stopping = "refresh.batch_transforms=[{_target_:own_batch_code.send_signal}]"
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", f"{signal.SIGTERM.value} 1 3")
        run(*brief(reviews), stopping, f"hydra.run.dir={tmp_path}")
    time.sleep(1)  # W&B names its folders by the second
    succeed("resume", tmp_path)
    parts = [ReadBack(part) for part in sorted(tmp_path.glob("wandb/offline-run-*"))]
    assert [part.run["run_id"] for part in parts] == [RunFolder(tmp_path).results()["run_id"]] * 2
    assert all(part.run["resume"] for part in parts)
    assert [any(record["type"] == "preempting" for record in part.records) for part in parts] == [True, False]
    steps = [point["item"]["step"] for part in parts for point in part.of("history") if "step" in point["item"]]
    assert steps == [point["step"] for point in RunFolder(tmp_path).metrics()]


def test_lightnings_own_wandb_logger_gives_each_job_a_run(reviews, tmp_path):
    stock = "logger._target_=pytorch_lightning.loggers.WandbLogger"
    succeed("-m", *brief(reviews), stock, "seed=0,1", f"hydra.sweep.dir={tmp_path}")
    for seed in (0, 1):
        logged, results = read_back(tmp_path / str(seed))[f"seed={seed}"], RunFolder(tmp_path / str(seed)).results()
        history = [point["item"] for point in logged.of("history")]
        assert logged.run["run_id"] == results["run_id"] and history[-1]["test/loss"] == results["test/loss"]
        assert [point["trainer/global_step"] for point in history if "val/loss" in point] == [6, 12]


class StandIn(BaseHTTPRequestHandler):
    """As much of W&B's server as it takes to start a run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.bodies.append(body)
        answer = {}
        if self.path == "/graphql" and b"upsertBucket" in body:
            project = {"name": "runner", "entity": {"name": "team"}}
            answer = {
                "upsertBucket": {
                    "bucket": {"id": "1", "name": json.loads(body)["variables"]["name"], "project": project}
                }
            }
        elif self.path == "/graphql" and b"viewer" in body:
            answer = {"viewer": {"id": "1", "entity": "team", "username": "me", "teams": {"edges": []}}}
        text = json.dumps({"data": answer}).encode()
        self.send_response(503 if self.server.down else 200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, own_wandb):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.down, server.bodies = False, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.delenv("WANDB_MODE")
        yield server
        wandb.teardown()
        server.shutdown()


@pytest.fixture(scope="module")
def unlogged(reviews, tmp_path_factory):
    return train(tmp_path_factory.mktemp("unlogged"), *brief(reviews), "logger=none")


def after_the_first_point(monkeypatch, action):
    log = Wandb.log

    def log_and_act(self, point):
        log(self, point)
        action()

    monkeypatch.setattr(Wandb, "log", log_and_act)


@pytest.mark.slow
def test_a_server_that_is_down_at_the_start_gives_an_offline_run(reviews, unlogged, server, tmp_path):
    server.down = True
    outcome = succeed(*brief(reviews), "logger.connect_timeout_s=3", f"hydra.run.dir={tmp_path / 'run'}")
    assert server.bodies and "W&B cannot be reached" in outcome.err and "wandb sync" in outcome.err
    assert_same_run(RunFolder(tmp_path / "run"), unlogged)
    (logged,) = read_back(tmp_path / "run").values()
    assert logged.summary["test/auc"] == unlogged.results()["test/auc"]


def test_a_server_that_goes_down_in_mid_run_costs_nothing(reviews, unlogged, server, tmp_path, monkeypatch):
    after_the_first_point(monkeypatch, lambda: setattr(server, "down", True))
    outcome = succeed(
        *brief(reviews),
        "logger.upload_timeout_s=2",
        "logger.connect_timeout_s=120",
        f"hydra.run.dir={tmp_path / 'run'}",
    )
    assert f"W&B: http://127.0.0.1:{server.server_port}/team/runner/runs/" in outcome.err
    assert_same_run(RunFolder(tmp_path / "run"), unlogged)
    left = ReadBack(outcome.err.partition("To upload the rest: wandb sync ")[2].splitlines()[0])
    assert left.summary["test/auc"] == unlogged.results()["test/auc"]
    assert any(b"embedding" in body for body in server.bodies) and not any(
        KEY.encode() in body for body in server.bodies
    )


@pytest.mark.slow
def test_a_dead_wandb_service_costs_neither_the_job_nor_the_next_ones_log(reviews, unlogged, tmp_path, monkeypatch):
    before, killed = set(psutil.Process().children()), []

    def kill_the_service():
        for child in set(psutil.Process().children()) - before if not killed else ():
            with suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()
                    killed.append(child)

    after_the_first_point(monkeypatch, kill_the_service)
    outcome = succeed("-m", *brief(reviews), "optim.lr=0.008,0.01", f"hydra.sweep.dir={tmp_path}")
    assert killed and outcome.err.count("W&B failed") == 1
    assert_same_run(RunFolder(tmp_path / "0"), unlogged)
    second = RunFolder(tmp_path / "1").results()
    assert ReadBack(next(tmp_path.glob(f"wandb/*{second['run_id']}"))).summary["status"] == "finished"


def test_tokens_in_the_environment_reach_no_file_and_no_log(reviews, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)  # which the crashing job puts in its error
    transform = [
        "refresh.batch_transforms=[{_target_:own_batch_code.misbehave}]",
        "refresh.batch_transforms.0.how=no,crash",
    ]
    outcome = run("-m", *brief(reviews), *transform, f"hydra.sweep.dir={tmp_path}")
    wandb.teardown()
    assert RunFolder(tmp_path / "1").results()["error"].endswith("transform ***")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {".wandb", ".log", ".yaml", ".ckpt"} <= {path.suffix for path in files}
    for secret in (KEY, HUB_TOKEN):
        assert secret not in outcome.out + outcome.err
        assert [path for path in files if secret.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "arguments",
    [
        [f"name={KEY}"],
        ["name=${oc.env:WANDB_API_KEY}"],
        ["-m", "name=a,${oc.env:WANDB_API_KEY}"],
        [f"logger.tags=[{HUB_TOKEN}]"],
        ["+model.api_key=hunter2"],
        ["data.path=https://me:hunter2@127.0.0.1/reviews.csv"],
        ["-m", "+hydra.job.env_set.HF_TOKEN=hunter2"],
        ["-m", "cluster=slurm", "hydra.launcher.setup=['export WANDB_API_KEY=hunter2']"],
    ],
    ids=range(8),
)
def test_a_setting_that_holds_a_secret_is_refused_without_repeating_it(reviews, tmp_path, monkeypatch, arguments):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("PATH", str(tmp_path))  # no sbatch, even on a cluster
    monkeypatch.chdir(tmp_path)
    message = refuse(*brief(reviews), *arguments)
    assert "holds a token, key or password" in message and not any(
        each in message for each in (KEY, HUB_TOKEN, "hunter2")
    )
    assert not list(tmp_path.iterdir())
