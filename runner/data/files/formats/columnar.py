"""What the formats with typed columns share: Parquet and Arrow."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.files.formats.base import Format
from runner.data.files.formats.class_labels import declared_classes
from runner.data.files.strings import as_strings
from runner.errors import UsageError

BYTE_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


class Columnar(Format):
    raw_records = has_types = True

    def adopt(self, schema: pa.Schema) -> None:
        fields = [field for field in schema if not field.name.startswith("__index_level_")]
        self.header = [field.name for field in fields]
        self.check_width(len(fields))
        if len(set(self.header)) < len(self.header):
            raise UsageError(f"{self.request.file} has two columns of the same name. Rename one.")
        for column, field in enumerate(fields):
            kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
            if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
                self.typed.add(column)
            elif pa.types.is_nested(kind):
                self.nested.add(column)
        self.classes = declared_classes(self.request, schema)
        self.blank_rows: list[int] = []
        self.unpacked = 0

    def column(self, batch: pa.RecordBatch, name: str, as_text: bool = False) -> pa.Array:
        column, where = batch[name], f"{self.request.file}: column '{name}'"
        if as_text and (classes := self.classes.get(name)):
            if not classes.several:
                column = classes.named(column, where)
            elif self.request.wants_words:
                column = classes.named_lists(column, where)
        try:
            if pa.types.is_dictionary(column.type) and column.type.value_type in BYTE_TYPES:
                # A text that is stored once can stand for gigabytes, so it is measured before it is repeated.
                texts = column.dictionary.cast(pa.large_string())
                self.unpacked += pc.sum(pc.binary_length(texts).take(column.indices)).as_py() or 0
                self.request.file.check_unpacked(self.unpacked, self.request.stored)
                column = texts.take(column.indices)
            if as_text:
                return as_strings(column)
            return column.cast(pa.large_string()) if column.type in BYTE_TYPES else column
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, ValueError, OverflowError):
            raise UsageError(f"{where} holds {batch[name].type}, which is not text or numbers.") from None

    def blank(self, batch: pa.RecordBatch, names: list[str], arrays: list[pa.Array]) -> np.ndarray:
        """Mark the rows that are blank in `arrays`. A hidden label is a value, whether it is read as a name or not."""
        cells = [batch[name] if name in self.classes else array for name, array in zip(names, arrays, strict=True)]
        return blank_in(cells, len(batch))

    def locate(self, row: int) -> str:
        for blank in self.blank_rows:
            row += blank <= row
        return f"row {row + 1}"


def blank_in(columns: list[pa.Array], rows: int) -> np.ndarray:
    """Mark the rows in which none of these columns has a value."""
    blank = np.ones(rows, bool)
    for column in columns:
        if pa.types.is_dictionary(column.type):
            empty = pa.array(blank_in([column.dictionary], len(column.dictionary))).take(column.indices).fill_null(True)
        elif column.type in (pa.string(), pa.large_string()):
            empty = pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).fill_null(True)
        else:
            empty = column.is_null(nan_is_null=True)
        blank &= empty.to_numpy(zero_copy_only=False)
    return blank
