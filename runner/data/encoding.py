"""The list of fields that turns rows into items. It is fitted once, on the training rows, and saved with the run."""

import dataclasses
import importlib
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.data.cache import Cache, digest_texts
from runner.data.corpus import WEIGHT, Columns
from runner.data.fields.base import Field, Fitting
from runner.data.fields.target import TargetField
from runner.data.items import Items
from runner.data.padding import Padding
from runner.data.tokenizers.base import Tokenizer
from runner.errors import UsageError
from runner.runs import migrate
from runner.runs.folder import ENCODING_FILE, read_versioned

_TOKENIZER_FOLDER = "tokenizer"


@dataclass
class Encoding:
    columns: Columns
    task: str  # the task's kind
    tokenizer: Tokenizer
    inputs: list[Field]
    target: TargetField

    @classmethod
    def fit(
        cls, target_field: type[TargetField], fitting: Fitting, rows: pa.Table, augmented: list[pa.Table]
    ) -> "Encoding":
        """Fit the fields on all training rows, and the tokenizer on their texts in `rows` and `augmented`."""
        corpus = fitting.corpus
        inputs = target_field.input_fields(fitting)
        target = target_field.fit(list(corpus.columns.target), fitting)
        for sample in augmented:
            target.check_transformed(sample)
        earlier: Encoding | None = fitting.earlier
        kept = (
            {(type(field), *field.columns): field for field in earlier.inputs if field.is_vocabulary} if earlier else {}
        )
        inputs = [kept.get((type(field), *field.columns), field) for field in inputs]
        encoding = cls(corpus.columns, corpus.task, fitting.tokenizer, inputs, target)
        if encoding.uses_tokenizer and earlier and earlier.uses_tokenizer:
            with tempfile.TemporaryDirectory() as folder:
                earlier.tokenizer.save(Path(folder))
                encoding._load_tokenizer(Path(folder))
        elif encoding.uses_tokenizer:
            encoding._load_tokenizer(encoding._fit_tokenizer(rows, augmented, fitting.cache))
        return encoding

    @property
    def fields(self) -> list[Field]:
        return [*self.inputs, self.target]

    @property
    def uses_tokenizer(self) -> bool:
        return any(field.uses_tokenizer for field in self.fields)

    @property
    def tokenizer_files(self) -> dict[str, str]:
        """The checksums of the fitted tokenizer's files."""
        return self.tokenizer.checksums if self.uses_tokenizer else {}

    @property
    def batches_ahead(self) -> int:
        return max(field.batches_ahead for field in self.fields)

    @property
    def sequences(self) -> dict[str, float | None]:
        """The sequences that the plan counts, each with its steps a second (None for tokens)."""
        return {name: rate for field in self.fields for name, rate in field.sequences().items()}

    def fit_padding(self, padding: Padding) -> Padding:
        """Return the strategy with its limits for these fields, or refuse it if it cannot apply to them."""
        cuts_clips = any(field.cuts_clips for field in self.inputs)
        padding = padding.for_fields(self.sequences, self.target.plans_answer, cuts_clips)
        for field in self.fields:
            field.check_padding(padding)
        return padding

    def precompute(self, rows: pa.Table, cache: Cache | None) -> list[Any]:
        """Do each field's slow part, so that `encode_part` is quick for any window of these rows."""
        return [field.precompute(rows, cache) for field in self.fields]

    def encode(self, rows: pa.Table, cache: Cache | None = None) -> Items:
        """Make one item of each row. Rows without the target columns get no target."""
        return self._assemble(rows, self.precompute(rows, cache))

    def encode_part(self, rows: pa.Table, precomputed: list[Any], places: np.ndarray) -> Items:
        """Encode rows that are at `places` in the table that was precomputed."""
        return self._assemble(rows, [None if whole is None else whole.take(places) for whole in precomputed])

    def apply_limits(self, items: Items, padding: Padding, held_out: bool = False) -> Items:
        """Return the items as they are planned and padded. A long row may have become several, or none."""
        for field in self.fields:
            items = field.apply_limits(items, padding, held_out)
        return items

    def unfamiliar(self, rows: pa.Table) -> dict[str, int]:
        return {what: count for field in self.fields for what, count in field.unfamiliar(rows).items()}

    def describe(self, rows: pa.Table) -> list[Any]:
        """Return each row as `inspect` lists it: its one cell that matters, or a dict of several."""
        shown = {name: cells for field in self.fields for name, cells in field.describe(rows).items()}
        shown = shown or rows.select(self.columns.inputs).to_pydict()
        described = [dict(zip(shown, cells, strict=True)) for cells in zip(*shown.values(), strict=True)]
        return described if len(shown) > 1 else next(iter(shown.values()))

    def save(self, folder: Path) -> None:
        saved = {
            "task": self.task,
            "columns": dataclasses.asdict(self.columns),
            "fields": [store_field(field) for field in self.fields],
        }
        (folder / ENCODING_FILE).write_text(json.dumps(migrate.stamped(saved), indent=1))
        if self.uses_tokenizer:
            (folder / _TOKENIZER_FOLDER).mkdir()
            self.tokenizer.save(folder / _TOKENIZER_FOLDER)

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer) -> "Encoding":
        saved = migrate.encoding(read_versioned(folder / ENCODING_FILE))
        *inputs, target = map(_restore_field, saved["fields"])
        assert isinstance(target, TargetField), "The last field must be the target."
        columns = Columns(**{role: tuple(names) for role, names in saved["columns"].items()})
        encoding = cls(columns, saved["task"], tokenizer, inputs, target)
        if encoding.uses_tokenizer:
            encoding._load_tokenizer(folder / _TOKENIZER_FOLDER)
        return encoding

    def _assemble(self, rows: pa.Table, precomputed: list[Any]) -> Items:
        items = Items({}, {}, None, np.arange(len(rows)))
        if WEIGHT in rows.column_names:
            items.row_weights = rows[WEIGHT].to_numpy().astype(np.float32)
        for field, own in zip(self.fields, precomputed, strict=True):
            field.encode(rows, own, items)
        return items

    def _fit_tokenizer(self, rows: pa.Table, augmented: list[pa.Table], cache: Cache) -> Path:
        """Return the cache entry that holds the tokenizer as fitted on these rows."""

        def texts_of(tables: list[pa.Table]) -> pa.ChunkedArray:
            columns = [texts for table in tables for field in self.fields for texts in field.texts(table)]
            return pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.large_string())

        def build(folder: Path) -> None:
            self.tokenizer.scratch = cache.scratch
            self.tokenizer.fit(plain, transformed)
            self.tokenizer.save(folder)

        plain, transformed = texts_of([rows]), texts_of(augmented)
        ingredients = [self.tokenizer.identity(), digest_texts([plain]), digest_texts([transformed])]
        return cache.entry("tokenizers", ingredients, build)

    def _load_tokenizer(self, folder: Path) -> None:
        self.tokenizer.restore(folder)
        for field in self.fields:
            field.attach(self.tokenizer)


def store_field(field: Field) -> dict[str, Any]:
    return {"class": f"{type(field).__module__}.{type(field).__name__}", "state": field.state()}


def _restore_field(stored: dict[str, Any]) -> Field:
    """Build a field from its state.

    A model may be a stranger's, so only our own fields are imported. Any other came in with its task.
    """
    module_name, _, name = stored["class"].rpartition(".")
    is_ours = module_name.startswith(("runner.data.fields.", "runner.tasks."))
    module = importlib.import_module(module_name) if is_ours else sys.modules.get(module_name)
    kind = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Field)):
        raise UsageError(
            f"This model was trained with the field {stored['class']}, which the module of its task no longer defines "
            "or imports. Put it back under that name."
        )
    return kind.from_state(stored["state"])
