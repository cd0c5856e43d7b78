"""The short names that `data.task` takes. Nothing here imports torch, so checking a config and `inspect` stay quick.

A task from outside the package needs no entry: `data.task._target_` names its class, and that names its target field.
"""

from typing import NamedTuple

from runner.data.fields.target import TargetField
from runner.data.rows.target_reader import TargetReader
from runner.errors import require
from runner.tasks.answers.prompted import AnswerField
from runner.tasks.answers.target import Seq2SeqField
from runner.tasks.classification.target import ClassField, FlagsField
from runner.tasks.ctc.target import TranscriptField
from runner.tasks.embedding.target import MatchField
from runner.tasks.infer import InferredTarget
from runner.tasks.language_model.target import NextTokenField
from runner.tasks.masked_lm.target import MaskedTokenField
from runner.tasks.regression.target import QuantityField
from runner.tasks.tagging.target import TagsField


class Kind(NamedTuple):
    task: str  # the `_target_` of the task's class
    target_field: type[TargetField]


KINDS = {
    "binary": Kind("runner.tasks.classification.task.Binary", ClassField),
    "multiclass": Kind("runner.tasks.classification.task.Multiclass", ClassField),
    "multilabel": Kind("runner.tasks.classification.task.Multilabel", FlagsField),
    "regression": Kind("runner.tasks.regression.task.Regression", QuantityField),
    "language_model": Kind("runner.tasks.language_model.task.LanguageModel", NextTokenField),
    "masked_lm": Kind("runner.tasks.masked_lm.task.MaskedLM", MaskedTokenField),
    "seq2seq": Kind("runner.tasks.answers.task.Seq2Seq", Seq2SeqField),  # type: ignore[type-abstract]
    "chat": Kind("runner.tasks.answers.task.Chat", AnswerField),
    "ctc": Kind("runner.tasks.ctc.task.Ctc", TranscriptField),
    "tagging": Kind("runner.tasks.tagging.task.Tagging", TagsField),
    "embedding": Kind("runner.tasks.embedding.task.Embedding", MatchField),
}

_REFUSALS_OF_SECTIONS = {
    "samples": "only language models write samples",
    "generate": "only data=seq2seq and data=chat decode their held-out rows",
}


def target_reader(kind: str | None, own: type[TargetField] | None = None) -> type[TargetReader]:
    """Return what reads the target columns for data.task. `own` is the `target_field` of a user's task.

    Under a built-in kind, a field that has no reading of its own gets the columns as that kind reads them.
    """
    if kind is None:
        return InferredTarget
    if kind not in KINDS:
        return own or TargetReader
    readers = [base for base in own.__mro__ if base is not TargetReader] if own else []
    has_reading = any(vars(base).keys() & {"read", "read_text", "has_column"} for base in readers)
    return own if own and has_reading else KINDS[kind].target_field


def check_section(key: str, field: type[TargetField]) -> None:
    """Refuse a key that the user gave, if its section is for other tasks than those with this target field."""
    section = key.partition(".")[0]
    if reason := _REFUSALS_OF_SECTIONS.get(section):
        require(section in field.takes_sections, f"{key} cannot apply: {reason}.")
