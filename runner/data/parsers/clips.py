"""A table with a column of clips, or a hub data set with an audio column. See docs/speech.md."""

import glob
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import notice
from runner.data.audio import embedded
from runner.data.audio.faults import Faults
from runner.data.audio.normalize import Normalizer, looks_turkish
from runner.data.audio.paths import folders_to_search, full_paths, with_full_paths
from runner.data.audio.sound import CORRUPT, EMPTY, ENDINGS, MISSING, hash_clips, measure_clips
from runner.data.cache import CLIPS
from runner.data.corpus import ID, SECONDS, Columns, Corpus, Origin, Speech
from runner.data.files import DataFile, TableReader, Wanted, find_files
from runner.data.files.columns import fold, with_column
from runner.data.files.locate import folder_tables
from runner.data.files.locate.split_names import FilesBySplit
from runner.data.parsers.table import Table
from runner.data.rows.cells import Cells
from runner.data.rows.parsed import Parsed, Stored
from runner.data.rows.splitting import OVER_LIMIT
from runner.data.scratch import Scratch
from runner.data.split import TEST, TRAIN, VAL
from runner.errors import Between, UsageError, require

_USUAL_NAMES = {
    "clips": ("audio", "path", "audio_path", "audio_filepath", "file", "file_name", "wav", "wav_filename", "clip"),
    "transcripts": ("sentence", "transcript", "transcription", "text"),
    "targets": ("label",),
}
_SOUND_ENDINGS = (*ENDINGS, ".m4a", ".aac", ".mp4", ".webm", ".wma")  # the user is told of those that we cannot read
_CLIPS_AT_ONCE = 1000


@dataclass(kw_only=True)
class Audio(Table):
    audio: str | int | None = None
    clips: str | None = None
    duration: str | int | None = None
    max_unusable: Annotated[float, Between(0, 1)] = 0.1
    normalize: Normalizer = field(default_factory=Normalizer)
    sample_rate: Annotated[int, Between(4000, 192_000)] | None = None
    mel_bins: Annotated[int, Between(1)] | None = None

    input_keys: ClassVar[tuple[str, ...]] = ("pair", "text", "audio", "categorical", "numeric")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.target_reader.reads_text:
            self.refuse_keys(["normalize"], "cannot apply: the targets are not transcripts. Remove it.")
        self.unpacked = self.context.cache.root / CLIPS  # for clips that are stored inside a table
        self.folders: dict[int, list[Path]] = {}  # by split, where relative paths may start; `locate` sets them
        self._scattered: set[int] = set()  # the splits whose tables lie in several folders

    def named_columns(self) -> dict[str, list[str | int]]:
        return super().named_columns() | {"audio": ["audio" if self.audio is None else self.audio]}

    def wanted(self, keys: Iterable[str]) -> list[Wanted]:
        return super().wanted([*keys, "duration"])

    def code_version(self) -> None:
        """The rows depend on the clips too, so they are never cached."""

    def locate(self, scratch: Path) -> tuple[Origin, FilesBySplit]:
        """Give tables of paths, and note for each split where its relative paths may start."""
        origin, found = super().locate(scratch)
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
        if self.audio is None:
            self.audio = self._guess_column(files[TRAIN][0], "audio", "clips")
        if self.target is None and self.target_reader.has_column:
            what = "transcripts" if self.target_reader.reads_text else "targets"
            self.target = self._guess_column(files[TRAIN][0], "target", what)
        return origin, files

    def _guess_column(self, file: DataFile, key: str, what: str) -> str:
        header = TableReader(file, None, self.read_options()).header
        found = [name for known in _USUAL_NAMES[what] for name in header if fold(name) == fold(known)]
        require(found, f"Name the column of {what} with data.{key}=NAME. {file} has: {', '.join(header[:30])}.")
        if len(found) > 1:
            notice(f"The {what} are read from '{found[0]}', and not '{found[1]}'. data.{key} overrides it.")
        return found[0]

    def parse(self, cells: Cells) -> Parsed:
        self._official_split, self._stated = cells.file_split, self.stated_seconds(cells)
        return super().parse(cells)

    def stated_seconds(self, cells: Cells) -> np.ndarray | None:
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
        seconds, faults = measure_clips(paths.tolist(), self._stated, self.lenient)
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
        left_out = {reason: faults == reason for reason in remedies}
        if self.target_reader.reads_text:
            left_out["no_words"] = np.array([not self.normalize(text) for text in rows[columns.target[0]].to_pylist()])
        return rows, left_out

    def cell_hashes(
        self, rows: pa.Table, columns: Columns, used: np.ndarray, scratch: Scratch
    ) -> dict[str, np.ndarray]:
        """Know a clip by its bytes, since one name can stand for other sound, and one sound can have two names."""
        hashes = super().cell_hashes(rows, columns, used, scratch)
        sounds = hashes[columns.audio[0]]
        sounds[used] = hash_clips(self._found[1].filter(used).to_pylist(), self.context.cache)
        self._clips_digest = hashlib.sha256(sounds[used].tobytes()).hexdigest()[:16]
        return hashes

    def language(self, corpus: Corpus) -> str | None:
        if looks_turkish(corpus.train[corpus.columns.target[0]].to_pylist()):
            notice("The transcripts look Turkish, so I goes with ı and İ with i. data.normalize.language overrides it.")
            return "tr"
        return None

    def corpus(self, stored: Stored, origin: Origin) -> Corpus:
        """Put full paths in place of those that were written, and each clip's duration beside them."""
        corpus = super().corpus(stored, origin)
        (audio,), (cells, paths, seconds) = corpus.columns.audio, self._found
        corpus.digest = hashlib.sha256(corpus.digest.encode() + seconds.to_numpy().tobytes()).hexdigest()[:16]
        # Only the clips in use are read, so they are no part of the digest, which data.limit leaves as it is.
        corpus.split_facts["data/clips_digest"] = self._clips_digest
        for official, split in ((TRAIN, "train"), (VAL, "val"), (TEST, "test")):
            rows = getattr(corpus, split)
            # Two splits may write the same path for different clips, so a split's own rows are searched first.
            searched = np.concatenate([np.flatnonzero(self._official_split == own) for own in (official, TRAIN)])
            places = pa.array(searched).take(pc.index_in(rows[audio], cells.take(searched).combine_chunks()))
            rows = with_column(rows, audio, paths.take(places))
            setattr(corpus, split, rows.append_column(SECONDS, seconds.take(places)))
        normalizer = self.normalize
        if self.target_reader.reads_text and not normalizer.language:
            normalizer = replace(normalizer, language=self.language(corpus))
        # Clips that data.limit left out are never looked at again, and must not water down the share.
        in_use = len(corpus.train) + len(corpus.val) + len(corpus.test)
        faults = Faults(self.max_unusable, in_use) if OVER_LIMIT in corpus.dropped else self._faults
        corpus.speech = Speech(normalizer, self.sample_rate, self.mel_bins, faults, self.target_reader.reads_text)
        return corpus

    def read_new(self, paths: Sequence[str], columns: Columns, ids: Sequence[Wanted]) -> Iterator[pa.Table]:
        """A path may be a clip too. A folder stands for the clips under it, or failing that for its tables."""
        for path in paths:
            clips = clips_at(path)
            require(not clips or len(columns.inputs) == 1, f"The model reads {list(columns.inputs)}. Give a table.")
            for start in range(0, len(clips), _CLIPS_AT_ONCE):
                part = pa.array(clips[start : start + _CLIPS_AT_ONCE], pa.large_string())
                yield pa.table({columns.audio[0]: part, ID: part})
            for file in [] if clips else find_files(path):
                with tempfile.TemporaryDirectory() as scratch:
                    table = embedded.unpack_file(file, Path(scratch), Path(scratch))
                    folders = folders_to_search(file, self.clips) + ([] if table == file else [Path(scratch)])
                    for rows in self.read_inputs([table], columns, ids):
                        yield with_full_paths(rows, columns.audio[0], folders)

    def for_predicting(self, rows: pa.Table, columns: Columns) -> pa.Table:
        return with_full_paths(rows, columns.audio[0], self.folders[TEST])


def clips_at(path: str) -> list[str]:
    """Return the sound files that a path, a folder or a glob stands for."""
    path = os.path.expanduser(path)
    if os.path.isdir(path) or (glob.has_magic(path) and not os.path.exists(path)):
        found = glob.glob(os.path.join(glob.escape(path), "**") if os.path.isdir(path) else path, recursive=True)
        return sorted(name for name in found if name.lower().endswith(_SOUND_ENDINGS) and not os.path.isdir(name))
    fault = measure_clips([path])[1][0]
    require(
        not fault or not path.lower().endswith(_SOUND_ENDINGS),
        f"Cannot transcribe {path}: {fault.replace('_', ' ')}. Give a WAV, FLAC, MP3 or Ogg file.",
    )
    return [] if fault else [path]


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
