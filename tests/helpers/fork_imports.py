"""What the fork server does once, so that no process forked from it has to. Nothing here may start a thread."""

import gc
import importlib
import pkgutil

import sklearn.feature_extraction.text
import sklearn.linear_model  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.modeling_utils  # noqa: F401
import wandb.cli.cli  # noqa: F401
from support import succeed

import runner

for module in pkgutil.walk_packages(runner.__path__, "runner."):
    importlib.import_module(module.name)
succeed("--cfg")  # Hydra looks for its plugins and builds its parsers
gc.freeze()
