"""One language of Mozilla's Common Voice: clips/ and its tables."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.audio.source import Audio
from runner.data.corpus import Columns, Corpus
from runner.data.files import TableFile, TableReader, Wanted
from runner.data.sources.cells import Cells
from runner.data.sources.origin import Origin, settle
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import UsageError, require

_OFFICIAL = {TRAIN: "train.tsv", VAL: "dev.tsv", TEST: "test.tsv"}
_CSV_QUOTED = re.compile(r'"((?:[^"]*"")+[^"]*)"')


@dataclass(kw_only=True)
class CommonVoice(Audio):
    def tables(self, scratch: Path) -> tuple[Origin, dict[int, list[TableFile]]]:
        """Never other.tsv or invalidated.tsv, which lie in the same folder, unless data.path names one."""
        origin, place = settle(self.name, self.path, self.hub, self.fallback, self.origin, self.how_to_get)
        require(origin == "path", f"data.path: there is no folder {place}. {self.how_to_get}")
        for key in ("subset", "split", "revision"):
            require(getattr(self, key) is None, f"data.{key} applies to hub data sets only.")
        folder = Path(place)
        if not folder.is_dir():
            tables = super().tables(scratch)[1]
        elif (folder / _OFFICIAL[TRAIN]).is_file():
            tables = {split: [TableFile(folder / n)] for split, n in _OFFICIAL.items() if (folder / n).is_file()}
        elif (folder / "validated.tsv").is_file():
            notice("There is no train.tsv, so validated.tsv is split" + (" by speaker." if self.group else "."))
            tables = {TRAIN: [TableFile(folder / "validated.tsv")]}
        else:
            languages = sorted(str(each.parent) for each in folder.glob("*/clips"))
            offer = f"Give one language, as in data.path={languages[0]}" if languages else self.how_to_get
            raise UsageError(f"data.path: {folder} has neither train.tsv nor validated.tsv. {offer}")
        self._first = tables[TRAIN][0]
        return origin, tables

    def stated_seconds(self, cells: Cells, columns: Columns) -> np.ndarray | None:
        file = self._first.path.with_name("clip_durations.tsv")
        if self.duration is not None or not file.is_file():
            return super().stated_seconds(cells, columns)
        reader = TableReader(TableFile(file), [Wanted(file.name, "clip"), Wanted(file.name, "duration[ms]")])
        if not (chunks := list(reader.chunks())):
            return None
        clips, milliseconds = pa.concat_tables(chunks).columns
        places = pc.fill_null(pc.index_in(cells.table[columns.audio[0]], clips.combine_chunks()), -1).to_numpy()
        return np.append(reader.numbers(milliseconds, "duration[ms]"), np.nan)[places] / 1000

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """The tables are read with quoting off, as many hold a lone quote mark. Some releases quote cells anyway."""
        (name,) = columns.target
        if self.quoting is False:
            cells = [
                quoted[1].replace('""', '"') if (quoted := _CSV_QUOTED.fullmatch(cell)) else cell
                for cell in rows[name].to_pylist()
            ]
            rows = rows.set_column(rows.column_names.index(name), name, pa.array(cells, pa.large_string()))
        return super().clean(rows, columns)

    def language(self, corpus: Corpus) -> str | None:
        reader = TableReader(self._first, [Wanted("locale", "locale", optional=True)], self.read_options())
        if reader.names[0] is not None:
            locales = pc.unique(next(reader.chunks()).column(0)).to_pylist()
            if len(locales) == 1 and re.fullmatch(r"[a-z]{2,3}(-.+)?", locales[0]):
                return str(locales[0])
        return super().language(corpus)
