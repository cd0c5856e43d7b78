"""The one door for old runs: it turns what an earlier release stored into what today's code reads."""

# Stored files, and users' own YAML files, name classes by the module that they were in.
_MOVED_MODULES = {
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


def moved(name: str) -> str:
    """Return today's name for a class or function that an earlier release named."""
    module, _, attribute = name.rpartition(".")
    return f"{_MOVED_MODULES[module]}.{attribute}" if module in _MOVED_MODULES else name
