"""The rows of the table, in its order. Each says what is compared at which size, and holds its own targets."""

from collections.abc import Callable

from benchmarks.report import Result
from benchmarks.rows import launching, pretrained, scale, searching, serving, text, training
from benchmarks.sitting import Sitting

ROWS: dict[str, Callable[[Sitting], Result]] = {
    "training": training.same_settings,
    "best": training.best_settings,
    "sweep": launching.sweep,
    "search": searching.halving,
    "words": text.words,
    "subwords": text.subwords,
    "batches": text.batches,
    "encoder": pretrained.encoder,
    "answers": pretrained.answers,
    "pairs": pretrained.pairs,
    "finetuning": pretrained.finetuning,
    "memory": pretrained.memory,
    "predict": pretrained.predicting,
    "onnx": serving.onnx,
    "smiles": training.redrawn_smiles,
    "large": scale.with_words,
    "huge": scale.tenfold,
    "spacy": scale.with_spacy,
    "launch": launching.first_step,
    "profile": training.profile,
    "operators": pretrained.operators,
}
