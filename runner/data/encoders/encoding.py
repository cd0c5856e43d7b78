"""All that is fitted on the training rows, once, and saved with the run: rows in, Items out."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.audio.corpus import SpeechCorpus
from runner.data.audio.features import Hearing
from runner.data.audio.speech import Speech
from runner.data.cache import Cache, checksums, digest_texts
from runner.data.corpus import Columns, Corpus, TaskName
from runner.data.encoders.columns import Categories, Quantiles
from runner.data.encoders.targets import Target
from runner.data.encoders.tokenizer import Tokenizer
from runner.data.items import Items, Ragged, Tokens
from runner.data.padding import Padding
from runner.errors import require
from runner.runs.folder import ENCODING_FILE, FORMAT, read_versioned

_TOKENIZER_FOLDER = "tokenizer"


@dataclass
class Encoding:
    columns: Columns
    task: TaskName
    tokenizer: Tokenizer
    target: Target
    categories: Categories
    quantiles: Quantiles
    tokenizer_files: dict[str, str]  # their checksums; encodings are cached under them
    speech: Speech | None = None

    @classmethod
    def fit(
        cls,
        corpus: Corpus,
        rows: pa.Table,
        augmented: list[pa.Table],
        tokenizer: Tokenizer,
        cache: Cache,
        hearing: Hearing | None = None,
    ) -> "Encoding":
        """The tokenizer is fitted on `rows` and `augmented`, and the rest on all training rows."""
        columns = corpus.columns
        speech = corpus.speech(hearing or Hearing(), tokenizer) if isinstance(corpus, SpeechCorpus) else None
        require(speech or corpus.task != "ctc", "data.task=ctc transcribes clips. Read them with data=audio.")

        def texts(tables: list[pa.Table]) -> pa.ChunkedArray:
            names = columns.target if speech else columns.text
            chunks = [chunk for table in tables for name in names for chunk in table[name].chunks]
            joined = pa.chunked_array(chunks, pa.large_string())
            return speech.transcripts(joined) if speech else joined

        def build(folder: Path) -> None:
            tokenizer.fit(texts([rows]), texts(augmented))
            tokenizer.save(folder)

        files = {}
        if columns.text or speech:
            fitted_from = [tokenizer.identity(), digest_texts([texts([rows])]), digest_texts([texts(augmented)])]
            files = _load_tokenizer(tokenizer, cache.entry("tokenizers", fitted_from, build))
        categories, quantiles = (
            Categories.fit(corpus.train, columns.categorical),
            Quantiles.fit(corpus.train, columns.numeric),
        )
        return cls(columns, corpus.task, tokenizer, Target.fit(corpus), categories, quantiles, files, speech)

    @property
    def predicts_next_token(self) -> bool:
        return self.task == "language_model"

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        tokenizer = self.tokenizer
        if self.speech:
            return [], []
        return ([tokenizer.start_id], [tokenizer.end_id]) if self.predicts_next_token else tokenizer.frame()

    def fit_padding(self, padding: Padding) -> Padding:
        """The strategy with its limits for these fields, or the reason why it cannot apply to them."""
        rates = dict.fromkeys(self.columns.audio, self.speech.features.steps_per_second) if self.speech else {}
        padding = padding.for_fields({**dict.fromkeys(self.columns.text), **rates})
        if self.speech:
            require(padding.truncate == "head", "padding.truncate cannot apply to speech: audio is never cut.")
        elif self.predicts_next_token:
            require(
                padding.truncate == "head",
                "padding.truncate cannot apply to a language model: long texts are cut into pieces, and none is lost.",
            )
        elif self.columns.text:
            special = sum(map(len, self.frame))
            require((padding.limits > special).all(), f"padding.max_length must exceed the {special} special tokens.")
        require(self.predicts_next_token or not padding.packs, "Packing is for language models. Use padding=bucketed.")
        return padding

    def encode(self, rows: pa.Table, cache: Cache | None = None) -> Items:
        """An item a row. With a cache, tokens are mapped from it. Rows without the target columns get no target."""
        sequences: dict[str, Ragged] = {name: self._tokens(rows[name], cache) for name in self.columns.text}
        dense = {}
        if self.columns.categorical:
            dense["categorical"] = self.categories.encode(rows)
        if self.columns.numeric:
            dense["numeric"] = self.quantiles.encode(rows)
        labelled = self.columns.target and self.columns.target[0] in rows.column_names
        if self.speech:
            clips: dict[str, Ragged] = {name: self.speech.clips(rows, name) for name in self.columns.audio}
            target = self._tokens(self.speech.transcripts(rows[self.columns.target[0]]), None) if labelled else None
            return Items(clips, dense, target, np.arange(len(rows)))
        return Items(sequences, dense, self.target.encode(rows) if labelled else None, np.arange(len(rows)))

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        """How many rows give the model nothing to go on in a column. Many of them point to a wrong file."""
        counts = {f"Empty '{name}'": pc.sum(pc.equal(rows[name], "")).as_py() for name in self.columns.text}
        counts |= {f"Missing '{name}'": rows[name].null_count for name in self.columns.numeric}
        unknown = (self.categories.encode(rows) == 0).sum(axis=0).tolist() if self.columns.categorical else []
        return counts | {
            f"A '{name}' that training hardly saw": n for name, n in zip(self.columns.categorical, unknown, strict=True)
        }

    def cut(self, items: Items, padding: Padding, held_out: bool = False) -> Items:
        """The items as they are planned and padded: for a language model, pieces of at most max_length."""
        if self.speech and not held_out:
            return self.speech.trainable(items, padding)
        return items.next_token_pieces(int(padding.limits[0])) if self.predicts_next_token else items

    def _tokens(self, texts: pa.ChunkedArray, cache: Cache | None) -> Tokens:
        def build(folder: Path) -> None:
            with (folder / "ids.int32").open("wb") as ids_file, (folder / "lengths.int64").open("wb") as lengths_file:
                for ids, lengths in self.tokenizer.encode(texts, frame, "Encoding"):
                    ids_file.write(ids.tobytes())
                    lengths_file.write(lengths.tobytes())

        frame = self.frame
        ids: np.ndarray = np.zeros(0, np.int32)
        lengths: np.ndarray = np.zeros(0, np.int64)
        if cache is not None and len(texts):
            ingredients = [self.tokenizer.identity(), self.tokenizer_files, frame, digest_texts([texts])]
            folder = cache.entry("tokens", ingredients, build)
            lengths = np.fromfile(folder / "lengths.int64", np.int64)
            if lengths.any():  # an empty file cannot be mapped
                ids = np.memmap(folder / "ids.int32", np.int32, mode="r").view(np.ndarray)
        elif len(texts):
            ids, lengths = map(np.concatenate, zip(*self.tokenizer.encode(texts, frame), strict=True))
        return Tokens.end_to_end(ids, lengths, self.tokenizer.pad_id, (len(frame[0]), len(frame[1])))

    def save(self, folder: Path) -> None:
        parts = {
            name: dataclasses.asdict(getattr(self, name)) for name in ("columns", "target", "categories", "quantiles")
        }
        parts |= {"speech": self.speech.state()} if self.speech else {}
        (folder / ENCODING_FILE).write_text(json.dumps({"format": FORMAT, "task": self.task, **parts}, indent=1))
        if self.columns.text or self.speech:
            (folder / _TOKENIZER_FOLDER).mkdir()
            self.tokenizer.save(folder / _TOKENIZER_FOLDER)

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer) -> "Encoding":
        state = read_versioned(folder / ENCODING_FILE)
        columns = Columns(**{role: tuple(names) for role, names in state["columns"].items()})
        speech = Speech.from_state(state["speech"]) if "speech" in state else None
        files = _load_tokenizer(tokenizer, folder / _TOKENIZER_FOLDER) if columns.text or speech else {}
        target, categories = Target(**state["target"]), Categories(**state["categories"])
        quantiles = Quantiles(**state["quantiles"])
        return cls(columns, state["task"], tokenizer, target, categories, quantiles, files, speech)


def _load_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, str]:
    tokenizer.load(folder)
    return checksums(folder)
