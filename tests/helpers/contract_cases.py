"""The cases of the contract tests: every task, source and model family, each on a few generated rows.

A new task adds a line to `CASES`. It needs an entry in `DATA` or `CHECKPOINTS` only if none of those suits it.
"""

import csv
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import chat_support
import pytest
import soundfile
import tiny_checkpoints as tiny
import tiny_writers
from speech_support import tones
from wav2vec_support import write_wav2vec2

LABELS = ("a", "b", "good")  # like every other word here, they are in the tiny checkpoints' vocabulary


class Row(NamedTuple):
    text: str  # no two are equal
    label: str


def make_rows(count=40, labels=LABELS, seed=0, coin_flips=False):
    """A row's first word tells its label, unless the labels are `coin_flips`, which can only be learned by heart."""
    rng, rows = random.Random(seed), []
    for number, code in enumerate(rng.sample(range(30**3), count)):
        cue, words = number % len(labels), [f"w{10 + code // 30**place % 30}" for place in range(3)]
        text = " ".join([f"w{cue}", *words, *words[: rng.randrange(3)]])
        rows.append(Row(text, rng.choice(labels) if coin_flips else labels[cue]))
    return rows


# Each function writes the rows into a folder, and returns the overrides that read them. The first names the file.


def _csv(path, records):
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(records[0]))
        table.writeheader()
        table.writerows(records)
    return path


def _record(row, labels):
    flags = {f"is_{label}": int(row.label == label) for label in labels}
    amounts = {f"of_{label}": 10 * (place + 1) + 5 * (row.label == label) for place, label in enumerate(labels)}
    others = {"title": row.text[::-1].partition(" ")[0][::-1], "shop": row.text[1], "size": len(row.text)}
    return {"text": row.text, "label": row.label, **flags, **amounts, **others}


def _table(folder, rows, labels, option="table", prefix=None):
    """With a `prefix`, the targets are a column for each label."""
    path = _csv(folder / "rows.csv", [_record(row, labels) for row in rows])
    target = f"[{','.join(prefix + label for label in labels)}]" if prefix else "label"
    return [f"data.path={path}", f"data={option}", "data.text=text", f"data.target={target}"]


def _mix(folder, rows, labels):
    parts = {"one": rows[: len(rows) // 2], "two": rows[len(rows) // 2 :]}
    paths = {name: _csv(folder / f"{name}.csv", [_record(row, labels) for row in own]) for name, own in parts.items()}
    sources = [f"+data.sources.{name}.path={path}" for name, path in paths.items()]
    return [*sources, "data=mix", "data.text=text", "data.target=label"]


def _text(folder, rows, labels):
    (folder / "lines.txt").write_text("".join(f"{row.text} {row.label}\n" for row in rows))
    return [f"data.path={folder / 'lines.txt'}", "data=text"]


def _molecules(folder, rows, labels):
    chains = ["".join("CNOS"[int(digit) % 4] + "C" * (int(digit) // 4) for digit in _digits(row)) for row in rows]
    return [f"data.path={_csv(folder / 'rows.csv', [{'smiles': chain} for chain in chains])}", "data=smiles"]


def _digits(row):
    return filter(str.isdigit, row.text)


def _chat(folder, rows, labels):
    path = chat_support.write_chats(folder / "chats.jsonl", [chat_support.turns(*row) for row in rows])
    return [f"data.path={path}", "data=chat"]


def _tagged(folder, rows, labels):
    """The first two words are an entity, whose type is the label."""
    words = [row.text.split() for row in rows]
    tags = [[f"B-{row.label}", f"I-{row.label}"] + ["O"] * (len(own) - 2) for row, own in zip(rows, words, strict=True)]
    lines = (json.dumps({"tokens": own, "tags": tagged}) + "\n" for own, tagged in zip(words, tags, strict=True))
    (folder / "sentences.jsonl").write_text("".join(lines))
    return [f"data.path={folder / 'sentences.jsonl'}", "data=tagging"]


def _clips(folder, rows, labels, target="sentence"):
    """A clip is tones that spell its `sentence`, in which each digit of the row's text is a letter."""
    records = []
    for row in rows:
        sentence, name = "".join("abc"[int(digit) % 3] for digit in _digits(row))[:5], f"{row.text}.wav"
        sound = tones(sentence, 16_000)
        sound[: len(row.text)] = [ord(letter) / 1000 for letter in row.text]  # so that no two clips are equal
        soundfile.write(folder / name, sound, 16_000)
        records.append({"path": name, "sentence": sentence, "label": row.label})
    return [f"data.path={_csv(folder / 'clips.csv', records)}", "data=audio", f"data.target={target}"]


DATA: dict[str, Callable] = {
    "classes": _table,
    "flags": partial(_table, prefix="is_"),
    "amounts": partial(_table, prefix="of_"),
    "answers": partial(_table, option="seq2seq"),
    "pairs": partial(_table, option="pairs"),
    "mix": _mix,
    "text": _text,
    "molecules": _molecules,
    "chat": _chat,
    "tagged": _tagged,
    "transcripts": _clips,
    "labelled clips": partial(_clips, target="label"),
}


def _causal(folder, family, template):
    tokenizer = chat_support.small_tokenizer(chat_support.TEMPLATES[template][0])
    return chat_support.write_model(folder, tokenizer, family, positions=1024)


_THINKING = "qwen 3, whose last answer alone has a block of reasoning"
# Each function writes a tiny checkpoint with random weights into a folder. Any other model is an option of conf/model.
CHECKPOINTS: dict[str, Callable] = {
    **{family: partial(tiny.write_checkpoint, family=family) for family in tiny.FAMILIES},
    **{f"{family} writer": partial(tiny_writers.write_text_to_text, family=family) for family in tiny_writers.FAMILIES},
    "sentence encoder": tiny.write_sentence_encoder,
    "gpt2 writer": partial(_causal, family="gpt2", template="none"),
    "llama writer": partial(_causal, family="llama", template="llama 3"),
    "qwen3 writer": partial(_causal, family="qwen3", template=_THINKING),
    "whisper": tiny_writers.write_whisper,
    "wav2vec2": partial(write_wav2vec2, norm="layer"),
    "wav2vec2-bert": tiny_writers.write_wav2vec2_bert,
}


@dataclass(frozen=True)
class Case:
    data: str  # of DATA
    model: str  # of CHECKPOINTS, or a built-in model
    more: str = ""  # further overrides, with spaces between them
    labels: tuple[str, ...] = LABELS
    exports: bool = True  # if it is pretrained

    def __str__(self):
        return f"{self.data}, {self.model} {self.more}".strip()

    @property
    def is_pretrained(self):
        return self.model in CHECKPOINTS

    def data_overrides(self, folder: Path, rows=None, labels=None):
        """Write the rows, by default `make_rows()`, into the folder. The first override names a file of them."""
        labels = labels or self.labels
        folder.mkdir(parents=True, exist_ok=True)
        own = [line for line in self.more.split() if line.startswith("data.")]
        return [*DATA[self.data](folder, rows or make_rows(labels=labels), labels), *own]

    def model_overrides(self, folder: Path):
        """Write the checkpoint, if there is one, into the folder. Under init_from, a run needs none of these."""
        if self.is_pretrained:
            folder.mkdir(parents=True, exist_ok=True)
            model = ["model=pretrained", f"model.name={CHECKPOINTS[self.model](folder)}"]
        else:
            model = [f"model={self.model}", "model.embedding=8", *["model.hidden=8"] * (self.model != "bag")]
        return [*model, *(line for line in self.more.split() if line.startswith(("model.", "tokenizer")))]

    def training_overrides(self):
        """Two epochs of a few steps each."""
        steps = ["trainer.max_epochs=2", "padding.batch_size=16", "optim.lr=0.01"]
        own = [line for line in self.more.split() if not line.startswith(("data.", "model.", "tokenizer"))]
        given = {line.partition("=")[0] for line in own}
        quiet = ["logger=none", "trainer.accelerator=cpu", "refresh.workers=0"]
        return [*(line for line in steps if line.partition("=")[0] not in given), *quiet, *own]

    def overrides(self, folder: Path, rows=None):
        """Write the data and the checkpoint under the folder, and return all that a run needs."""
        data = self.data_overrides(folder / "data", rows)
        return [*data, *self.model_overrides(folder / "base"), *self.training_overrides()]


_TWO, _LORA, _SHORT = LABELS[:2], "model.lora.rank=2", "generate.max_length=4"
_SAMPLES = "samples.max_length=4"
CASES = [
    Case("classes", "gru"),
    Case("classes", "lstm", "data.categorical=shop data.numeric=size calibrate.thresholds=true", _TWO),
    Case("flags", "gru"),
    Case("amounts", "bag", "data.task=regression"),
    Case("mix", "transformer"),
    Case("tagged", "lstm"),
    Case("text", "transformer", _SAMPLES),
    Case("molecules", "lstm", f"{_SAMPLES} samples.count=4"),
    Case("text", "transformer", "data.task=masked_lm refresh.every_n_epochs=1 padding=packed padding.max_length=8"),
    Case("pairs", "bag", "refresh=hard_negatives"),
    Case("answers", "gru", _SHORT),
    Case("chat", "transformer", _SHORT),
    Case("transcripts", "gru"),
    Case("labelled clips", "transformer", "data.task=multiclass"),
    Case("classes", "bert", "calibrate.temperature=true padding.max_length=6 padding.truncate=tail"),
    Case("classes", "sentence encoder"),
    Case("amounts", "roberta", "data.task=regression padding.max_length=16"),
    Case("flags", "deberta"),
    Case("classes", "deberta-v2", "data.text=null data.pair=[text,title]", _TWO),
    Case("tagged", "modernbert"),
    Case("classes", "xlnet", "model.pooling=mean", exports=False),
    Case("classes", "llama", _LORA),
    Case("flags", "qwen3"),
    Case("classes", "gemma3_text", labels=_TWO),
    Case("classes", "t5"),
    Case("text", "gpt2 writer", f"{_SAMPLES} {_LORA} model.lora.targets=[c_attn,lm_head]"),
    Case("text", "bert", "data.task=masked_lm refresh.every_n_epochs=1"),
    Case("pairs", "bert", "data.negative=title"),
    Case("chat", "llama writer", f"{_SHORT} data.stream=true"),
    Case("chat", "qwen3 writer", _SHORT),
    Case("answers", "flan-t5 writer", _SHORT),
    Case("answers", "mt5 writer", f"{_SHORT} {_LORA}"),
    Case("answers", "bart writer", f"{_SHORT} model.dropout=0.1"),
    Case("answers", "t5gemma writer", _SHORT),
    Case("transcripts", "whisper", f"{_SHORT} data.task=seq2seq"),
    Case("transcripts", "wav2vec2"),
    Case("transcripts", "wav2vec2-bert"),
    Case("labelled clips", "wav2vec2-bert", "data.task=multiclass"),
]
every_case = pytest.mark.parametrize("case", CASES, ids=str)
