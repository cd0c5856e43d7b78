"""The README.md of an export: a model card with the data, the settings and the scores of the run."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from runner.console import redacted
from runner.data.encoding import Encoding
from runner.inference.load import SavedModel
from runner.runs.folder import RunFolder, flatten
from runner.version import __version__

ADAPTER_CONFIG_FOLDER = "base"  # a config.json beside an adapter would make transformers look for whole weights
_PIPELINES = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForCausalLM": "text-generation",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModel": "sentence-similarity",
    "AutoModelForAudioClassification": "audio-classification",
    "AutoModelForCTC": "automatic-speech-recognition",
    "AutoModelForSpeechSeq2Seq": "automatic-speech-recognition",
}
_LIBRARIES = {"AutoModel": "sentence-transformers"}
_FOLDERS = re.compile(r"""(?<![^='",:\[ ])(\w+:|~)?/[^='",]*/""")
_DATA_KEYS = ("name", "hub", "subset", "revision", "text", "pair", "audio", "target")
_SETTINGS = ("seed", "model.", "optim.", "loss.", "padding.", "trainer.max_", "trainer.precision", "trainer.accumulate")


def model_card(saved: SavedModel, model: Any, encoding: Encoding, adapter: bool) -> str:
    """Write the card. Paths are cut down to their last part, since a card is made to be published."""
    config, run = saved.config, RunFolder(saved.folder.parent)
    results = run.results() if run.model_dir == saved.folder else {}
    name = model.checkpoint.name
    is_local = Path(name).is_absolute() or Path(name).is_dir()
    base = Path(name).name if is_local else name
    header = {
        "library_name": "peft" if adapter else _LIBRARIES.get(model.auto_class, "transformers"),
        "base_model": None if is_local else name,
        "pipeline_tag": _PIPELINES.get(model.auto_class),
    }
    data = {key: config["data"].get(key) for key in _DATA_KEYS}
    data["file"] = Path(str(config["data"].get("path") or "").partition("?")[0]).name
    data |= {
        key.removeprefix("data/"): results.get(key) for key in ("data/train_rows", "data/val_rows", "data/test_rows")
    }
    data |= {"digest": saved.facts["data/digest"], "labels": list(encoding.target.labels)}
    settings = {key: value for key, value in flatten(config).items() if key.startswith(_SETTINGS)}
    settings = {key: value for key, value in settings.items() if not key.endswith("._target_")} | {"model.name": base}
    scores = {key: value for key, value in results.items() if key.startswith(("val/", "test/"))}
    parts = [
        f"---\n{yaml.safe_dump({key: value for key, value in header.items() if value})}---",
        f"# {'An adapter for' if adapter else 'A model from'} {_code(base)}",
        f"Trained with runner {__version__}. The licence of the base model and that of the data apply.",
        f"## Use\n\n```python\n{_usage(model, adapter, encoding.uses_tokenizer)}\n```",
        *_input_format(encoding),
        f"## Run\n\n{_listed(run_facts(saved))}",
        f"## Data\n\n{_listed(data)}",
        f"## Settings\n\n{_listed(settings)}",
        f"## Scores\n\n{_listed(scores) or 'They are in the results.json of the run, which was not at hand.'}",
    ]
    return redacted("\n\n".join(parts)) + "\n"


def run_facts(saved: SavedModel) -> dict[str, Any]:
    """Name the model's run, its parent and its command, in which each path is cut down to its last part."""
    run = RunFolder(saved.folder.parent)
    known = (run.results() if run.model_dir == saved.folder else {}) | saved.facts
    command = str(known.get("command") or "")
    is_typed = command.startswith("python ")  # and not a call from Python
    words = [_FOLDERS.sub("", word) for word in (shlex.split(command) if is_typed else [command])]
    named = {key: known.get(key) for key in ("run_id", "parent/run_id", "parent/step")}
    return named | {"command": shlex.join(words) if is_typed else words[0]}


def _input_format(encoding: Encoding) -> list[str]:
    if not (columns := encoding.target.joined_columns(encoding.columns)):
        return []
    lines = ", ".join(_code(f"{name}: ...") for name in columns)
    return [f"Give it one text with a line for each column, as in training: {lines}."]


def _usage(model: Any, adapter: bool, has_tokenizer: bool) -> str:
    auto, config = model.auto_class, model.network.config
    if adapter:
        name, reader = ("tokenizer", "AutoTokenizer") if has_tokenizer else ("extractor", "AutoFeatureExtractor")
        decoding = (
            f'base.generation_config = GenerationConfig.from_pretrained(folder, subfolder="{ADAPTER_CONFIG_FOLDER}")\n'
        )
        return (
            "from peft import PeftConfig, PeftModel\n"
            f"from transformers import AutoConfig, {auto}, {reader}, GenerationConfig\n\n"
            "adapter = PeftConfig.from_pretrained(folder)\n"
            f"base = {auto}.from_pretrained(\n"
            "    adapter.base_model_name_or_path,\n    revision=adapter.revision,\n"
            f'    config=AutoConfig.from_pretrained(folder, subfolder="{ADAPTER_CONFIG_FOLDER}"),\n'
            f'    dtype="{model.checkpoint.dtype}",\n    ignore_mismatched_sizes=True,\n).float()\n'
            f"{decoding if model.network.can_generate() else ''}"
            f"model = PeftModel.from_pretrained(base, folder)\n{name} = {reader}.from_pretrained(folder)"
        )
    if auto in _LIBRARIES:
        return "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder)"
    if auto not in _PIPELINES:
        return (
            f"from transformers import {auto}, AutoTokenizer\n\n"
            f"model = {auto}.from_pretrained(folder)\ntokenizer = AutoTokenizer.from_pretrained(folder)"
        )
    problem = getattr(config, "problem_type", None)
    options = ", truncation=True" if problem and model.reads_text else ""
    if problem == "regression":
        options += ', function_to_apply="none"'
    return f'from transformers import pipeline\n\nmodel = pipeline("{_PIPELINES[auto]}", folder{options})'


def _listed(values: dict[str, Any]) -> str:
    shown = {
        key: round(value, 6) if key.startswith(("val/", "test/")) and isinstance(value, float) else value
        for key, value in values.items()
    }
    return "\n".join(f"- {_code(key)}: {_code(value)}" for key, value in shown.items() if value not in (None, "", []))


def _code(value: Any) -> str:
    """Write a value as a code span, so that a label or a column's name is never read as markup."""
    text = " ".join((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).split())
    fence = "`" * (text.count("`") + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
