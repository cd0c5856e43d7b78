"""The short names that `data.task` takes. Nothing here imports torch, so checking a config and `inspect` stay quick.

A task from outside the package needs no entry: `data.task._target_` names its class, and that names its target field.
"""

from typing import NamedTuple

from runner.data.fields.target import TargetField
from runner.tasks.answers.prompted import AnswerField
from runner.tasks.answers.target import Seq2SeqField
from runner.tasks.classification.target import ClassField, FlagsField
from runner.tasks.ctc.target import TranscriptField
from runner.tasks.language_model.target import NextTokenField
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
    "seq2seq": Kind("runner.tasks.answers.task.Seq2Seq", Seq2SeqField),  # type: ignore[type-abstract]
    "chat": Kind("runner.tasks.answers.task.Chat", AnswerField),
    "ctc": Kind("runner.tasks.ctc.task.Ctc", TranscriptField),
    "tagging": Kind("runner.tasks.tagging.task.Tagging", TagsField),
}
