import gc
import os
import shutil
import signal
from pathlib import Path

# Before torch is imported. Tests run side by side, and tiny models gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import yaml
from remembered_configs import remember_what_is_parsed
from server_support import server, waits  # noqa: F401
from stream_support import streamed  # noqa: F401
from support import write_reviews

from runner.config import loader


def pytest_collection_finish():
    # The libraries' objects all stay, so looking for garbage among them only slows the tests.
    gc.freeze()
    gc.set_threshold(20_000)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test touches the user's cache, data or W&B account."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("RUNNER_CACHE", str(home / "cache"))
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        for name in ("RUNNER_DATA", "WANDB_DIR", "WANDB_PROJECT"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def configs_are_parsed_once():
    with pytest.MonkeyPatch.context() as patch:
        remember_what_is_parsed(patch)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets."""
    folder = os.environ.get("RUNNER_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("RUNNER_TEST_DATA does not name the folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return write_reviews(tmp_path_factory.mktemp("reviews") / "reviews.csv")


@pytest.fixture
def change_defaults(tmp_path, monkeypatch):
    """A function that does to a copy of conf/ what a later release might: it changes a default and adds a key."""
    conf = shutil.copytree(loader.BUILT_IN, tmp_path / "later_conf")
    monkeypatch.setattr(loader, "BUILT_IN", conf)

    def change():
        file = conf / "optim" / "adamw.yaml"
        file.write_text(
            yaml.safe_dump(yaml.safe_load(file.read_text()) | {"weight_decay": 0.25, "arguments": {"eps": 0.5}})
        )

    return change
