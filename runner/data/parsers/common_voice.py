"""One language of Mozilla's Common Voice: clips/ and its tables."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.corpus import Columns, Corpus
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.columns import with_column
from runner.data.files.locate.paths import Found
from runner.data.parsers.clips import Audio
from runner.data.rows.cells import Cells
from runner.errors import UsageError

_OFFICIAL = ("train.tsv", "dev.tsv", "test.tsv")
_CSV_QUOTED = re.compile(r'"((?:[^"]*"")+[^"]*)"')


@dataclass(kw_only=True)
class CommonVoice(Audio):
    def find(self, path: str) -> Found:
        """Take the official tables, and never other.tsv or invalidated.tsv beside them unless data.path names one."""
        folder = Path(path)
        if not folder.is_dir():
            return super().find(path)
        if (folder / "train.tsv").is_file():
            return Found([DataFile(str(folder / name)) for name in _OFFICIAL if (folder / name).is_file()])
        if (folder / "validated.tsv").is_file():
            notice("There is no train.tsv, so validated.tsv is split" + (" by speaker." if self.group else "."))
            return Found([DataFile(str(folder / "validated.tsv"))])
        languages = sorted(str(clips.parent) for clips in folder.glob("*/clips"))
        offer = f"Give one language, as in data.path={languages[0]}" if languages else self.how_to_get
        raise UsageError(f"data.path: {folder} has neither train.tsv nor validated.tsv. {offer}")

    def download(self, hub_id: str, scratch: Path) -> Found:
        raise UsageError(f"data.path: there is no folder {hub_id}. {self.how_to_get}")

    def stated_seconds(self, cells: Cells) -> np.ndarray | None:
        file = self.first_table.path.with_name("clip_durations.tsv")
        if self.duration is not None or not file.is_file():
            return super().stated_seconds(cells)
        reader = TableReader(DataFile(str(file)), [Wanted(file.name, "clip"), Wanted(file.name, "duration[ms]")])
        if not (chunks := list(reader.chunks())):
            return None
        clips, milliseconds = pa.concat_tables(chunks).columns
        places = pc.fill_null(
            pc.index_in(cells.table[cells.names("data.audio")[0]], clips.combine_chunks()), -1
        ).to_numpy()
        return np.append(reader.numbers(milliseconds, "duration[ms]"), np.nan)[places] / 1000

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """Unquote the cells that some releases quote. Quoting is off in reading, as many hold a lone quote mark."""
        if self.quoting is False and self.target_reader.reads_text:
            (name,) = columns.target
            cells = [
                quoted[1].replace('""', '"') if (quoted := _CSV_QUOTED.fullmatch(cell)) else cell
                for cell in rows[name].to_pylist()
            ]
            rows = with_column(rows, name, pa.array(cells, pa.large_string()))
        return super().clean(rows, columns)

    def language(self, corpus: Corpus) -> str | None:
        reader = TableReader(self.first_table, [Wanted("locale", "locale", optional=True)], self.read_options())
        if reader.names[0] is not None:
            locales = pc.unique(next(reader.chunks()).column(0)).to_pylist()
            if len(locales) == 1 and re.fullmatch(r"[a-z]{2,3}(-.+)?", locales[0]):
                return str(locales[0])
        return super().language(corpus)
