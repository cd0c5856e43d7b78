"""The one door for old runs: it turns what an earlier release stored into what today's code reads.

Every stored file carries a format number, which writers get from `stamped`. Only this module looks at it. Each
function returns a new value, and leaves the file as it is. docs/architecture.md says which change needs which step.
"""

import glob
import json
import os
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.errors import require

_FORMAT = 4
_RELEASE_1_CONF = Path(__file__).with_name("release_1_conf.json")  # it must never change

Stored = Mapping[str, Any]


# The stamp


def stamped(values: Stored, like: Stored | None = None) -> dict[str, Any]:
    """Return the values with today's format number, or with that of the stored file that they were made from."""
    number = _FORMAT if like is None else _format_of(like)
    return {"format": number} | {key: value for key, value in values.items() if key != "format"}


def refuse_newer(stored: Stored, path: Path, has_number: bool = False) -> None:
    """Refuse what a later release wrote. With `has_number`, a file without a number raises KeyError."""
    number = int(stored["format"]) if has_number else _format_of(stored)
    require(number <= _FORMAT, f"{path} has format {number}, and this runner reads up to {_FORMAT}. Upgrade runner.")


def _format_of(stored: Stored) -> int:
    return int(stored.get("format", 1))  # release 1's configs have no number


# Moved classes. Stored files, and users' own YAML files, name a class or function by the module that it was in.

_MOVED_MODULES = {
    "runner.data.answers.chat": "runner.data.parsers.chat",
    "runner.data.audio.common_voice": "runner.data.parsers.common_voice",
    "runner.data.audio.source": "runner.data.parsers.clips",
    "runner.data.sources.molecules": "runner.data.parsers.molecules",
    "runner.data.sources.table": "runner.data.parsers.table",
    "runner.data.sources.tagged": "runner.data.parsers.tagged",
    "runner.data.streams.text": "runner.data.parsers.text",
    "runner.data.encoders.backoff": "runner.data.tokenizers.backoff",
    "runner.data.encoders.subwords": "runner.data.tokenizers.subwords",
    "runner.data.encoders.vocabulary": "runner.data.tokenizers.vocabulary",
    "runner.data.fields.answer": "runner.tasks.answers.prompted",
    "runner.data.fields.decoder": "runner.tasks.answers.decoder",
    "runner.data.fields.label": "runner.tasks.classification.target",
    "runner.data.fields.next_token": "runner.tasks.language_model.target",
    "runner.data.fields.quantity": "runner.tasks.regression.target",
    "runner.data.fields.seq2seq": "runner.tasks.answers.target",
    "runner.data.fields.tags": "runner.tasks.tagging.target",
    "runner.data.fields.transcript": "runner.tasks.ctc.target",
    "runner.data.fields.whisper": "runner.tasks.answers.whisper",
    "runner.tasks.classify": "runner.tasks.classification.task",
    "runner.tasks.ctc": "runner.tasks.ctc.task",
    "runner.tasks.language_model": "runner.tasks.language_model.task",
    "runner.tasks.regress": "runner.tasks.regression.task",
    "runner.tasks.seq2seq": "runner.tasks.answers.task",
    "runner.tasks.tagging": "runner.tasks.tagging.task",
}
# Single names, whole on both sides. They go before their module's line above.
_MOVED_NAMES = {
    "runner.data.answers.seq2seq.Seq2Seq": "runner.data.parsers.table.Table",
    "runner.data.sources.molecules.write_nci_sample": "runner.data.rows.samples.write_molecules",
    "runner.data.sources.synthetic_comments.write_sample": "runner.data.rows.samples.write_comments",
    "runner.data.streams.tables.TableMix": "runner.data.parsers.table.TableMix",
    "runner.data.fields.tags.WordsField": "runner.data.fields.words.WordsField",
}


def moved(name: str) -> str:
    """Return today's name for a class or function that an earlier release named."""
    module, _, attribute = name.rpartition(".")
    return _MOVED_NAMES.get(name) or (f"{_MOVED_MODULES[module]}.{attribute}" if module in _MOVED_MODULES else name)


def with_todays_names(value: Any) -> Any:
    """Return a copy of plain values, with every name of ours as it is today."""
    if isinstance(value, Mapping):
        return {key: with_todays_names(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [with_todays_names(inner) for inner in value]
    return moved(value) if isinstance(value, str) else value


# Configs


@dataclass(frozen=True)
class _Added:
    """A key that came with the format `since`, and the `value` under which an older run behaves as it did.

    With `targets`, the key belongs only in a section whose `_target_` is one of these, or lies in one of these modules.
    `when` picks runs by their config. A `*` in the key stands for each entry, as in data.sources.*.path.
    """

    since: int
    key: str
    value: Any
    targets: tuple[str, ...] = ()
    when: Callable[[Stored], Any] = lambda config: True


def _at(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name) if isinstance(config, Mapping) else None
    return config


def _todays(module: str, *names: str) -> tuple[str, ...]:
    return tuple(moved(f"runner.{module}.{name}") for name in names)


def _is_streamed(config: Stored) -> bool:
    return _at(config, "data._target_") not in _CHAT or bool(_at(config, "data.stream") or _at(config, "data.sources"))


def _may_have_read_class_numbers(config: Stored) -> bool:
    """Release 1 read a ClassLabel in a Parquet file as numbers. Only hub data, whose id is no path, had names."""
    paths = [source.get("path") for source in _sources(_at(config, "data"))]
    return any(
        isinstance(path, str)
        and (os.path.isabs(path) or "://" in path)
        and (re.search(r"\.(parquet|pq)$", path, re.I) or (_at(config, "data.categorical") and not _TABLE.search(path)))
        for path in paths
    )


def _sources(data: dict[str, Any]) -> list[dict[str, Any]]:
    members = data.get("sources")
    return [one for one in (data, *(members.values() if isinstance(members, dict) else ())) if isinstance(one, dict)]


def _may_be_pretrained(config: Stored) -> bool:
    return _at(config, "model._target_") not in _todays("models.options", "recurrent", "transformer", "bag")


_TABLES = (
    *_todays("data.sources", "table.Table", "molecules.Molecules"),
    *_todays("data.audio", "source.Audio", "common_voice.CommonVoice"),
)
_TABLE_MIX = _todays("data.streams.tables", "TableMix")
_TEXT, _TEXT_MIX = _todays("data.streams.text", "Text"), _todays("data.streams.text", "TextMix")
_CHAT, _TAGGED = _todays("data.answers.chat", "Chat"), _todays("data.sources.tagged", "TaggedSentences")
_BYTE_PAIRS = _todays("data.encoders.subwords", "BytePairs")
_VOCABULARIES = _todays("data.encoders.vocabulary", "Words", "Characters", "Spacy")
_PRETRAINED = _todays("models.options", "pretrained")

# The first line that fits a run gives the value.
_SOURCES = _TABLES + _TAGGED + _CHAT + _TABLE_MIX + _TEXT + _TEXT_MIX
_ADDED_KEYS = [
    *(_Added(2, key, None) for key in ("init_from", "refresh.source_weights", "optim.warmup_steps", "optim.schedule")),
    *(_Added(2, f"trainer.{key}", None) for key in ("auto_steps", "max_tokens")),
    _Added(2, "trainer.strategy", "auto"),
    _Added(2, "trainer.fast_dev_run", False),
    _Added(2, "trainer.overfit_batches", 0),
    _Added(2, "trainer.shortcuts", False, when=_may_be_pretrained),
    _Added(2, "optim.groups", {}),
    _Added(2, "optim.boost_new_layers", False, when=_may_be_pretrained),
    _Added(2, "optim.follow_max_time", False, when=lambda config: _at(config, "trainer.max_time")),
    _Added(2, "loss", {"label_smoothing": 0.0, "focal_gamma": 0.0}),
    _Added(2, "calibrate", {"temperature": False, "thresholds": False}),
    _Added(3, "calibrate.precision", None),
    _Added(2, "generate", {"beams": 1, "max_length": 256, "rows": "auto", "metrics": {}}),
    _Added(2, "checkpoint.keep", 3),
    _Added(2, "baseline.linear", "auto"),
    _Added(2, "tokenizer.compose_accents", False, _VOCABULARIES + _BYTE_PAIRS),
    _Added(2, "tokenizer.split", "gpt2", _BYTE_PAIRS),
    _Added(2, "model.ngram_heads", False, _todays("models.options", "recurrent")),
    *(_Added(2, f"model.{key}", None, _PRETRAINED) for key in ("head", "freeze", "language", "task")),
    _Added(2, "model.lora", {"rank": None, "alpha": None, "dropout": 0.0, "targets": None}, _PRETRAINED),
    _Added(2, "model.gradient_checkpointing", False, _PRETRAINED),
    _Added(2, "model.dtype", "float32", _PRETRAINED),
    *(
        _Added(2, f"data.{key}", None, _TABLES + _TABLE_MIX)
        for key in ("pair", "row_weight", "label_separator", "positive")
    ),
    _Added(2, "data.order_by", None, _TABLES),
    *(_Added(2, f"data.{key}", None, _TABLES + _TEXT) for key in ("val_path", "test_path")),
    *(_Added(2, f"data.sources.*.{key}", None, _TEXT_MIX) for key in ("val_path", "test_path")),
    *(
        _Added(2, f"data.{key}", None, _TEXT)
        for key in ("header", "separator", "quoting", "decimal", "sheet", "skip_lines")
    ),
    _Added(2, "data.class_names", False, _TABLES + _TABLE_MIX, _may_have_read_class_numbers),
    _Added(2, "data.hash_files", False, _TEXT + _TEXT_MIX),
    _Added(2, "data.window_scale", 1, _TABLE_MIX + _TEXT + _TEXT_MIX),
    _Added(3, "data.class_names", None, _TABLES + _TAGGED + _CHAT),
    _Added(3, "data.files", None, _TABLES + _TAGGED + _CHAT + _TEXT),
    _Added(3, "data.drop_blank", False, _TABLES + _TAGGED + _CHAT),
    _Added(3, "data.exact_spelling", False, _TABLES + _TAGGED + _CHAT + _TABLE_MIX),
    _Added(3, "data.hash_files", True, _CHAT + _TEXT + _TEXT_MIX),
    _Added(3, "data.window_scale", None, _CHAT + _TABLE_MIX + _TEXT + _TEXT_MIX),
    _Added(3, "data.split_by", "trimmed", _CHAT + _TEXT + _TEXT_MIX, _is_streamed),
    _Added(3, "data.split_by", "input", _CHAT),
    _Added(3, "data.drop_copies", True, _CHAT + _TABLE_MIX + _TEXT + _TEXT_MIX, _is_streamed),
    _Added(3, "data.drop_copies", False, _TABLES + _TAGGED + _CHAT),
    _Added(3, "data.copies", "exact", _SOURCES),
    _Added(3, "data.hold_out_seen", True, _SOURCES, lambda config: config.get("init_from")),
    _Added(3, "data.hold_out_seen", False, _SOURCES),
    *(_Added(3, f"data.{key}", None, _TABLES + _TAGGED + _CHAT + _TABLE_MIX) for key in ("split_column", "exclude")),
    _Added(3, "data.shuffle_gb", 0, _CHAT + _TEXT + _TEXT_MIX, _is_streamed),
    _Added(3, "data.shuffle_gb", None, _CHAT),
    _Added(3, "optim.boost_new_layers", True),
    _Added(3, "optim.follow_max_time", True),
    _Added(3, "trainer.shortcuts", True),
    _Added(3, "fork_from", None),
    _Added(3, "monitor.min_rows", 0),
    _Added(3, "baseline.frozen", False, when=_may_be_pretrained),
    _Added(3, "baseline.frozen", "auto"),
    _Added(3, "logger.upload_text", False, _todays("training.loggers", "Wandb")),
    _Added(3, "tokenizer.ngrams", None, _todays("data.encoders.backoff", "Backoff")),
    _Added(3, "init_weights", "fitting", when=lambda config: config.get("init_from")),
    _Added(3, "init_weights", "earlier"),
    _Added(3, "model.layerdrop", True, _PRETRAINED, lambda config: _at(config, "model.dropout")),
    _Added(3, "model.layerdrop", False, _PRETRAINED),
    _Added(3, "model.class_means", False, _PRETRAINED),
    _Added(4, "model.adversarial", 0.0, _PRETRAINED),
    _Added(4, "model.boost_top_layers", False, _PRETRAINED),
]


def config(stored: Stored) -> dict[str, Any]:
    """Return a config in today's keys and names. It is a stored one, or was composed from a stored conf/."""
    number, todays = _format_of(stored), with_todays_names(stored)
    if number == 1:
        _keep_own_code_as_in_format_1(todays)
    if _at(stored, "data._target_") == "runner.data.answers.seq2seq.Seq2Seq":  # it read tables and clips alike
        parser = "table.Table" if todays["data"].get("audio") is None else "clips.Audio"
        todays["data"] |= {"_target_": f"runner.data.parsers.{parser}", "drop_blank": True}
    for added in _ADDED_KEYS:
        if number < added.since:
            _add(added, todays)
    if number < 3 and _at(todays, "model._target_") in _PRETRAINED and _at(todays, "model.lora.rank"):
        lora = todays["model"]["lora"]
        lora["targets"] = lora.get("targets") or ["all-linear"]  # the default has since come to follow the architecture
    return stamped(todays)


def _add(added: _Added, config: dict[str, Any]) -> None:
    names = added.key.split(".")
    target = str(_at(config, f"{names[0]}._target_") or "")
    fits = not added.targets or any(f"{target}.".startswith(f"{name.rstrip('.')}.") for name in added.targets)
    if fits and added.when(config):
        _set_if_missing(config, names, added.value)


def _set_if_missing(section: Any, names: list[str], value: Any) -> None:
    if not isinstance(section, dict):
        return
    if not names[1:]:
        section.setdefault(names[0], with_todays_names(value))
    elif names[0] == "*":
        for entry in section.values():
            _set_if_missing(entry, names[1:], value)
    elif names[0] in section or "*" not in names:
        _set_if_missing(section.setdefault(names[0], {}), names[1:], value)


def _keep_own_code_as_in_format_1(value: Any, key: str = "") -> None:
    """Release 1 built no nested `_target_`, gave a transform no feedback, and let a model have its own `loss`."""
    if isinstance(value, list):
        for place, inner in enumerate(value):
            if key in ("transforms", "batch_transforms", "rotate") and isinstance(inner, str) and _is_own(inner):
                value[place] = {"_target_": inner}
            _keep_own_code_as_in_format_1(value[place], key)
    elif isinstance(value, dict) and not _is_own(value.get("_target_")):
        for name, inner in value.items():
            _keep_own_code_as_in_format_1(inner, name)
    elif isinstance(value, dict):
        if any("'_target_'" in repr(inner) for inner in value.values()):
            value.setdefault("_recursive_", False)
        if key in ("transforms", "batch_transforms", "rotate"):
            value.setdefault("_feedback_", False)
        if key == "model":
            value.setdefault("ignore_own_training", True)


def _is_own(target: Any) -> bool:
    return isinstance(target, str) and not target.startswith("runner.")


def built_in_snapshot(stored: Stored) -> Path | None:
    """Return the conf/ that a run or sweep began with, given its config or record, if its release stored none."""
    return _RELEASE_1_CONF if _format_of(stored) == 1 else None


# The data of a run that goes on. Release 1 found files and read targets by other rules, and no config says so.

_TABLE = re.compile(r"\.(csv|tsv|tab|psv|json|jsonl|ndjson|parquet|pq|xlsx|xlsm|xlsb|xls|ods|smi|smiles)$", re.I)
_MAYBE_TABLE = re.compile(r"\.(txt|dat|data)$|^[^.]+$", re.I)
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_(infos?|dict))(\..*)?|thumbs\.db|desktop\.ini|_success", re.I)
_PACKING = re.compile(r"(\.(gz|gzip|zip|bz2|xz|zst|zstd))+$", re.I)
_MISSING = ("", "na", "n/a", "n.a.", "nan", "-nan", "null", "none", "nil", "<na>", "#n/a", "#na", "\\n", "?")
_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "validation")


def data_as_begun(config: Stored, snapshot: Stored, encodings: Iterable[Stored]) -> dict[str, Any]:
    """Return the `data` section that gives a run its own rows, with keys for what its release worked out otherwise.

    `snapshot` is that of the run or its sweep, and `encodings` are those of the run and of jobs on the same data.
    """
    data: dict[str, Any] = with_todays_names(config["data"])
    if _format_of(snapshot) < 3 and data.get("_target_") in _SOURCES:
        data["lenient"] = True
    if _format_of(snapshot) > 1 or data.get("_target_") not in _TABLES + _TABLE_MIX + _TEXT + _TEXT_MIX:
        return data
    is_text = data["_target_"] in _TEXT + _TEXT_MIX
    for source in _sources(data)[data["_target_"] in _TEXT_MIX :]:  # that one's own path is a folder of sources
        path = source.get("path")
        if isinstance(path, str) and os.path.isabs(path) and not (source.get("val_path") or source.get("test_path")):
            found = _text_keys(source) if is_text else _table_keys(path)
            source |= {key: value for key, value in found.items() if value not in (None, {}) and not source.get(key)}
    if not is_text:
        data["exact_spelling"] = True
    fitted = next((encoding for encoding in encodings if _format_of(encoding) == 1), None)
    if fitted and fitted["task"] in ("binary", "multiclass", "multilabel", "regression"):
        data["task"] = data.get("task") or fitted["task"]
        if fitted["target"].get("named_classes"):
            data["labels"] = data.get("labels") or fitted["target"]["labels"]
        elif len(fitted["columns"]["target"]) > 1:  # a row was left out if any of its targets was missing
            spellings = {spell(cell) for cell in _MISSING for spell in (str, str.upper, str.title)} | {"NaN"}
            data["drop_labels"] = [*(data.get("drop_labels") or []), *sorted(spellings)]
    return data


def _table_keys(path: str) -> dict[str, Any]:
    return {"files": _table_splits(_table_files(path)), "class_names": False}


def _table_files(path: str) -> list[str]:
    """Name the tables in a folder or a zip, or that a glob matches. Subfolders count only in a zip."""
    place = Path(path).expanduser()
    if place.is_dir():
        names = [file.name for file in place.iterdir() if file.is_file()]
    elif place.is_file() and place.suffix.lower() == ".zip" and zipfile.is_zipfile(place):
        with zipfile.ZipFile(place) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
    else:
        names = [] if place.exists() else _names_under(place, _matches(place))
    names = [name for name in names if not re.search(r"(^|/)(\.|~\$|__MACOSX)", name)]
    unpacked = {name: _PACKING.sub("", name) for name in names if not _NOT_DATA.fullmatch(Path(name).name)}
    if any(name.lower().endswith(".zip") and not _TABLE.search(own) for name, own in unpacked.items()):
        return []  # a zip of several tables, which today's rules open as release 1's did
    names = sorted(name for name, own in unpacked.items() if own == name or own not in unpacked)
    by_kind = ([name for name in names if kind.search(Path(unpacked[name]).name)] for kind in (_TABLE, _MAYBE_TABLE))
    return next(filter(None, by_kind), [])


def _table_splits(names: list[str]) -> dict[str, list[str]]:
    """Sort tables into splits by a word anywhere in a file's own name. A name that is that word alone wins."""
    named: dict[str, list[str]] = {}
    exactly: dict[str, list[str]] = {}
    for name in names:
        words = re.findall(r"[a-z]+|\d+", _PACKING.sub("", Path(name).name).lower().rsplit(".", 1)[0])
        splits = {_SPLITS[word] for word in words if word in _SPLITS}
        if words == ["test", "labels"]:
            named.setdefault("test_labels", []).append(name)
        elif len(splits) == 1:
            (exactly if len(words) == 1 else named).setdefault(splits.pop(), []).append(name)
    return named | exactly if len(names) > 1 and (named or exactly) else {"train": names} if names else {}


def _text_keys(source: Stored) -> dict[str, Any]:
    """Every file of a corpus was data, and the last split's word in its path counted. All but tables were lines."""
    place = Path(source["path"]).expanduser()
    files = [place] if place.is_file() else sorted({file for match in _matches(place) for file in _files_under(match)})
    are_lines = files and source.get("text") in (None, "text") and not any(map(_has_records, files))
    keys: dict[str, Any] = {"unit": "line" if are_lines else None}
    if files and not place.is_file():
        shared = place if place.is_dir() else Path(os.path.commonpath([file.parent for file in files]))
        named: dict[str | None, list[str]] = {}
        known = _SPLITS | {"testing": "test"}
        for file, name in zip(files, _names_under(place, files), strict=True):
            words = [word for word in re.findall("[a-z]+", str(file.relative_to(shared)).lower()) if word in known]
            named.setdefault(known[words[-1]] if words and len(files) > 1 else None, []).append(name)
        keys["files"] = {"train": named.pop(None, [])} | named
    return keys


def _has_records(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(64).lstrip()
    return start.startswith((b"{", b"PAR1")) or bool(_TABLE.search(_PACKING.sub("", file.name)))


def _matches(place: Path) -> list[Path]:
    return [place] if place.exists() else [Path(match) for match in glob.glob(str(place), recursive=True)]


def _files_under(place: Path) -> list[Path]:
    if place.is_dir():
        return [file for entry in place.iterdir() if entry.name[0] != "." for file in _files_under(entry)]
    return [place] if place.is_file() and not _NOT_DATA.fullmatch(place.name) else []


def _names_under(place: Path, files: list[Path]) -> list[str]:
    """Name files from the folder that was given, or that the glob starts in."""
    start = next(folder for folder in (place, *place.parents) if folder.is_dir())
    return [file.relative_to(start).as_posix() for file in files if file.is_file()]


# Encodings


def encoding(stored: Stored) -> dict[str, Any]:
    """Return the values of an encoding.json with today's list of fields."""
    fields = _fields_of_format_1(stored) if _format_of(stored) == 1 else stored["fields"]
    fields = [field | {"class": moved(field["class"])} for field in fields]
    for field in fields if _format_of(stored) < 3 else ():
        # These took whatever the chat template and the tokenizer made of a text.
        if field["class"] in _todays("data.fields", "answer.AnswerField", "decoder.DecoderField"):
            field["state"] = field["state"] | {"unchecked": True}
        elif field["class"] == "runner.data.fields.audio.AudioField":
            field["state"] = field["state"] | {"transcribed": True}
        elif field["class"] == moved("runner.data.fields.tags.TagsField"):  # B_PER was a word class
            field["state"] = field["state"] | {"as_classes": any(tag[1:2] == "_" for tag in field["state"]["labels"])}
    return stamped({**stored, "fields": fields})


def _fields_of_format_1(saved: Stored) -> list[dict[str, Any]]:
    """Return the stored fields that mean what this format 1 encoding meant, with the target last."""
    columns, target, speech = saved["columns"], saved["target"], saved.get("speech")

    def field(kind: str, names: list[str], /, **state: Any) -> dict[str, Any]:
        return {"class": f"runner.data.fields.{kind}", "state": {"columns": names, **state}}

    if saved["task"] == "language_model":
        return [field("next_token.NextTokenField", [], labels=[], text=columns["text"][0])]
    if speech:
        return [
            field("audio.AudioField", columns["audio"], kind=speech["kind"], features=speech["features"]),
            field("transcript.TranscriptField", columns["target"], labels=[], normalizer=speech["normalizer"]),
        ]
    inputs = [field("text.TextField", [name]) for name in columns["text"]]
    if columns["categorical"]:
        inputs.append(field("category.CategoryField", columns["categorical"], **saved["categories"]))
    if columns["numeric"]:
        inputs.append(field("number.NumberField", columns["numeric"], **saved["quantiles"]))
    if saved["task"] == "regression":
        kind, keys = "quantity.QuantityField", ["labels", "log", "mean", "scale"]
    else:
        kind = "label.ClassField" if target["named_classes"] else "label.FlagsField"
        keys = ["labels", "rates", "class_weights"]
    return [*inputs, field(kind, columns["target"], **{key: target[key] for key in keys})]


# Weights and checkpoints


def weights(named: Stored, stored_with: Stored, config: Stored) -> dict[str, Any]:
    """Return weights under today's names. `stored_with` is their checkpoint or model.json, and `config` their run's."""
    return {_weight_name(name, _format_of(stored_with), config): value for name, value in named.items()}


def _weight_name(name: str, number: int, config: Stored) -> str:
    return name


def checkpoint(stored: Stored) -> dict[str, Any]:
    """Return a checkpoint as it would be written today. Its checksums are of the file, so check them before this."""
    todays = _checkpoint_of_format_1(stored) if _format_of(stored) == 1 else dict(stored)
    settings = config(json.loads(stored.get("settings", "{}")))
    for key in ("state_dict", "current_model_state", "frozen_state_dict", "frozen_current_model_state"):
        if key in todays:
            todays[key] = weights(todays[key], stored, settings)
    return stamped(todays | {"settings": json.dumps(settings)})


def files_of_ranks(folder: Path) -> list[Path]:
    """Return the files of a sharded checkpoint of format 2: an ordinary checkpoint of each rank's shards."""
    return [folder / f"rank-{rank}.pt" for rank in range(len(list(folder.glob("rank-*.pt"))))]


def joined_ranks(
    parts: Sequence[Any], parameters: Collection[str], concatenate: Callable[[list[Any]], Any]
) -> dict[str, Any] | None:
    """Return the one checkpoint that those files make, or None unless all are whole and of the same step."""
    if None in parts or len({part["global_step"] for part in parts}) > 1:
        return None
    joined, settings = dict(parts[0]), config(json.loads(parts[0].get("settings", "{}")))
    if len(parts) != settings["trainer"].get("devices", 1) * settings["trainer"].get("num_nodes", 1):
        return None
    joined["state_dict"] = {  # every rank holds a whole buffer
        name: concatenate([part["state_dict"][name] for part in parts])
        if _weight_name(name, _format_of(joined), settings) in parameters
        else first
        for name, first in joined["state_dict"].items()
    }
    frozen = [part.get("frozen_state_dict", {}) for part in parts]
    joined["frozen_state_dict"] = {name: ",".join(own[name] for own in frozen) for name in frozen[0]}
    for place, optimizer in enumerate(joined.get("optimizer_states", [])):
        for number, state in optimizer["state"].items():
            for key in [key for key, value in state.items() if getattr(value, "ndim", 0)]:  # the others are counts
                state[key] = concatenate([part["optimizer_states"][place]["state"][number][key] for part in parts])
    return joined


def _checkpoint_of_format_1(stored: Stored) -> dict[str, Any]:
    """Add what Lightning looks for. Such a run had no callbacks, and kept the loss scale in its own state."""
    run = dict(stored["run"])
    added = {"pytorch-lightning_version": metadata.version("pytorch-lightning"), "lr_schedulers": []}
    if loss_scaling := run.pop("loss_scaling"):
        added["MixedPrecision"] = loss_scaling
    if run["validation_due"] or run["position"]["epoch_steps"]:
        run["open_epoch"] = run["epoch"]
    # Every group peaked at optim.lr, even if the user's own optimizer had given it another rate.
    peak = {"initial_lr": json.loads(stored["settings"])["optim"]["lr"]}
    optimizers = [
        state | {"param_groups": [group | peak for group in state["param_groups"]]}
        for state in stored.get("optimizer_states") or []
    ]
    return {**stored, **added, "run": run, "optimizer_states": optimizers}
