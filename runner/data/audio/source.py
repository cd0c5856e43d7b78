"""Any table of clips and transcripts, or a hub data set with an audio column."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.audio import embedded
from runner.data.audio.corpus import SpeechCorpus
from runner.data.audio.faults import Faults
from runner.data.audio.normalize import Normalizer, looks_turkish
from runner.data.audio.paths import folders_to_search, full_paths, with_full_paths
from runner.data.audio.sound import CORRUPT, EMPTY, MISSING, measure_clips
from runner.data.cache import CLIPS
from runner.data.corpus import SECONDS, Columns, Corpus, TaskName
from runner.data.files import DataFile, TableReader, Wanted
from runner.data.files.columns import fold, with_column
from runner.data.files.locate import folder_tables
from runner.data.files.locate.paths import Found
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.sources.cells import Cells
from runner.data.sources.hub import HubData
from runner.data.sources.origin import Origin
from runner.data.sources.table import Table, listed
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import Between, UsageError, require

_USUAL_NAMES = {
    "audio": ("audio", "path", "audio_path", "audio_filepath", "file", "file_name", "wav", "wav_filename", "clip"),
    "target": ("sentence", "transcript", "transcription", "text"),
}


@dataclass(kw_only=True)
class Audio(Table):
    task: TaskName | None = "ctc"
    audio: str | int | None = None
    clips: str | None = None
    duration: str | int | None = None
    max_unusable: Annotated[float, Between(0, 1)] = 0.1
    normalize: Normalizer = field(default_factory=Normalizer)
    sample_rate: Annotated[int, Between(4000, 192_000)] | None = None
    mel_bins: Annotated[int, Between(1)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.task in ("ctc", "seq2seq"),
            f"data.task={self.task} cannot apply to audio, which is transcribed: use ctc or seq2seq.",
        )
        require(self.pair is None, "data.pair cannot apply to speech. Remove it.")
        require(self.text is None, "data.text cannot apply to speech. Name the transcripts with data.target.")
        for key in ("categorical", "numeric"):
            require(not listed(getattr(self, key)), f"data.{key} cannot apply to speech: the model hears audio alone.")
        require(len(listed(self.target)) <= 1, "data.target names the one column of transcripts.")
        require(not self.drop_labels, "data.drop_labels cannot apply to transcripts. Filter them with a transform.")
        self.unpacked = self.context.cache.root / CLIPS  # for clips that are stored inside a table
        self.folders: dict[int, list[Path]] = {}  # by split, where relative paths may start; `files` sets them
        self._scattered: set[int] = set()  # the splits whose tables lie in several folders

    def wanted(self) -> list[Wanted]:
        own = [Wanted(f"data.{key}", column) for key in ("audio", "duration") for column in listed(getattr(self, key))]
        return own + super().wanted()

    def download(self, hub_id: str, scratch: Path) -> Found:
        if self.context.format > 1:
            return super().download(hub_id, scratch)
        tables = []
        for name, rows in HubData(hub_id, self.subset, self.revision).format_1_splits(self.split).items():
            batches = rows.with_format("arrow").iter(embedded.ROWS_AT_ONCE)
            tables.append(embedded.unpack(batches, rows.data.schema, self.unpacked, scratch / f"{name}.parquet"))
        return Found(tables)

    def files(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        """Give tables of paths, and note for each split where its relative paths may start."""
        origin, found = super().files(scratch)
        self.first_table, files = found[TRAIN][0], {}
        for split, tables in found.items():
            if all(map(folder_tables.is_transcript_list, tables)):
                table, root = folder_tables.transcript_table(
                    tables, self.encoding, scratch / f"transcripts_{split}.jsonl"
                )
                require(self.clips is None, "data.clips cannot apply: these clips lie beside their transcripts.")
                files[split], self.folders[split] = [table], [root]
                continue
            files[split] = [embedded.unpack_file(table, self.unpacked, scratch) for table in tables]
            self.folders[split] = folders_to_search(tables[0], self.clips, self.first_table)
            if origin == "hub" or files[split] != tables:
                self.folders[split].append(self.unpacked)
            elif len({table.path.parent for table in tables}) > 1:
                self._scattered.add(split)
        if self.audio is None or self.target is None:
            self._guess_columns(files[TRAIN][0])
        return origin, files

    def for_predicting(self, rows: pa.Table, columns: Columns) -> pa.Table:
        return with_full_paths(rows, columns, self.folders[TEST])

    def _guess_columns(self, file: DataFile) -> None:
        header = TableReader(file, None, self.read_options()).header
        for key, usual in _USUAL_NAMES.items():
            if getattr(self, key) is None:
                found = [name for known in usual for name in header if fold(name) == fold(known)]
                what = "clips" if key == "audio" else "transcripts"
                require(found, f"Name the column of {what} with data.{key}=NAME. {file} has: {', '.join(header[:30])}.")
                if len(found) > 1:
                    notice(f"The {what} are read from '{found[0]}', and not '{found[1]}'. data.{key} overrides it.")
                setattr(self, key, found[0])

    def columns(self, cells: Cells) -> Columns:
        columns = super().columns(cells)
        self._official_split = cells.official_split
        self._stated = self.stated_seconds(cells, columns)
        return columns

    def stated_seconds(self, cells: Cells, columns: Columns) -> np.ndarray | None:
        """Return each row's duration, where a table gives it, and else NaN."""
        names = cells.names("data.duration")
        return cells.numbers(names[0]) if names else None

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        """Find and check the clips. Paths stay as written until the split, so that moving the data moves no row."""
        cells = rows[columns.audio[0]]
        paths = np.empty(len(cells), dtype=object)
        for split, folders in self.folders.items():
            places = np.flatnonzero(self._official_split == split)
            written = cells.take(places).to_pylist()
            require(
                split not in self._scattered
                or Path(self.clips or "").is_absolute()
                or all(Path(cell).is_absolute() for cell in written),
                "data.path names tables in several folders, whose relative paths could be mistaken for each other. "
                "Write full paths in them, or give the clips' one folder in full as data.clips.",
            )
            paths[places] = full_paths(written, folders)
        seconds, faults = measure_clips(paths.tolist(), self._stated)
        if (faults == MISSING).all():
            raise UsageError(
                f"No clip of the column '{columns.audio[0]}' was found, such as {paths[0]}. "
                + ("Give their folder as data.clips" if self.clips is None else "Check that data.clips is their folder")
                + ", or name another column with data.audio."
            )
        if self._stated is not None:
            _check_stated(paths[faults == ""], seconds[faults == ""])
        self._found = cells, pa.array(paths, pa.large_string()), pa.array(seconds)
        for row, cell in enumerate(cells.to_pylist()):
            if not cell.strip():  # or all such rows would count as one clip
                paths[row] = f"(no path in row {row})"
        self._faults = Faults(self.max_unusable, len(set(paths)))
        remedies = {MISSING: "Check data.clips", EMPTY: "Replace them", CORRUPT: "Save them as WAV, FLAC, MP3 or Ogg"}
        for reason, remedy in remedies.items():
            self._faults.add(paths[faults == reason].tolist(), reason.removesuffix("_clip"), remedy)
        wordless = np.array([not self.normalize(text) for text in rows[columns.target[0]].to_pylist()])
        return rows, {**{reason: faults == reason for reason in remedies}, "no_words": wordless}

    def language(self, corpus: Corpus) -> str | None:
        if looks_turkish(corpus.train[corpus.columns.target[0]].to_pylist()):
            notice("The transcripts look Turkish, so I goes with ı and İ with i. data.normalize.language overrides it.")
            return "tr"
        return None

    def open(self) -> Corpus:
        corpus = super().open()
        (audio,), (cells, paths, seconds) = corpus.columns.audio, self._found
        parts = {key.name: getattr(corpus, key.name) for key in fields(corpus)}
        # With the durations, so that other audio under the same names shows.
        parts["digest"] = hashlib.sha256(corpus.digest.encode() + seconds.to_numpy().tobytes()).hexdigest()[:16]
        for official, split in ((TRAIN, "train"), (VAL, "val"), (TEST, "test")):
            rows = parts[split]
            # Two splits may write the same path for different clips, so a split's own rows are searched first.
            searched = np.concatenate([np.flatnonzero(self._official_split == own) for own in (official, TRAIN)])
            places = pa.array(searched).take(pc.index_in(rows[audio], cells.take(searched).combine_chunks()))
            rows = with_column(rows, audio, paths.take(places))
            parts[split] = rows.append_column(SECONDS, seconds.take(places))
        in_use = len(corpus.train) + len(corpus.val) + len(corpus.test)
        return SpeechCorpus(
            **parts,
            normalizer=replace(self.normalize, language=self.normalize.language or self.language(corpus)),
            sample_rate=self.sample_rate,
            mel_bins=self.mel_bins,
            # Clips that data.limit left out are never looked at again, and must not water down the share.
            faults=Faults(self.max_unusable, in_use) if "over_limit" in corpus.dropped else self._faults,
        )


def _check_stated(paths: np.ndarray, stated: np.ndarray) -> None:
    """Refuse durations that are not seconds, such as milliseconds. A few clips' headers are enough to tell."""
    every = max(1, len(paths) // 20)
    paths, stated = paths[::every], stated[::every]
    seconds, faults = measure_clips(paths.tolist())
    wrong = np.flatnonzero((faults == "") & (np.abs(stated - seconds) > 0.5 + 0.1 * seconds))
    if len(wrong) > len(paths) / 2:
        raise UsageError(
            f"The stated durations are not the clips' seconds: {paths[wrong[0]]} lasts {seconds[wrong[0]]:.3g} s, not "
            f"{stated[wrong[0]]:g}. Correct them, or go without data.duration or clip_durations.tsv."
        )
