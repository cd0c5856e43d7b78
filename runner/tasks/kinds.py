"""The short names that `data.task` takes. Nothing here imports torch, so checking a config and `inspect` stay quick.

A task from outside the package needs no entry: `data.task._target_` names its class, and that names its target field.
"""

from typing import NamedTuple

from runner.data.fields.answer import AnswerField
from runner.data.fields.label import ClassField, FlagsField
from runner.data.fields.next_token import NextTokenField
from runner.data.fields.quantity import QuantityField
from runner.data.fields.seq2seq import Seq2SeqField
from runner.data.fields.tags import TagsField
from runner.data.fields.target import TargetField
from runner.data.fields.transcript import TranscriptField


class Kind(NamedTuple):
    task: str  # the `_target_` of the task's class
    target_field: type[TargetField]


KINDS = {
    "binary": Kind("runner.tasks.classify.Binary", ClassField),
    "multiclass": Kind("runner.tasks.classify.Multiclass", ClassField),
    "multilabel": Kind("runner.tasks.classify.Multilabel", FlagsField),
    "regression": Kind("runner.tasks.regress.Regression", QuantityField),
    "language_model": Kind("runner.tasks.language_model.LanguageModel", NextTokenField),
    "seq2seq": Kind("runner.tasks.seq2seq.Seq2Seq", Seq2SeqField),  # type: ignore[type-abstract]
    "chat": Kind("runner.tasks.seq2seq.Chat", AnswerField),
    "ctc": Kind("runner.tasks.ctc.Ctc", TranscriptField),
    "tagging": Kind("runner.tasks.tagging.Tagging", TagsField),
}
