"""Clips, tables of them, transcripts and batches, up to the model."""

import io
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from speech_support import QUIET, SMALL, audio, first_batch, tones, write_clips, write_table
from support import inspect, prepare, refuse, succeed, table

from runner.data.audio import effects, sound
from runner.data.audio.effects import Clip, with_noise, with_speed
from runner.data.audio.features import LogMel
from runner.data.audio.normalize import Normalizer
from runner.data.batch import Batch, Padded
from runner.data.corpus import Columns
from runner.data.epoch import Slot, steps_from
from runner.data.transforms.audio import spec_augment


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return write_table(folder / "all.tsv", write_clips(folder, 40))


def epoch_batches(prepared, epoch=0):
    pipeline = prepared.pipeline
    pipeline.epochs = epoch + 1
    start = pipeline.start_of(epoch)
    return [pipeline.pad(Slot(step, 0)) for step in steps_from(start, pipeline.windows(start))]


def ids(rows):
    return rows["_id"].to_pylist()


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.wav", 96_000, 6), ("a.flac", 22_050, 2), ("a.mp3", 44_100, 2), ("a.ogg", 48_000, 1)],
)
def test_any_format_rate_and_channels_give_the_same_sound(tmp_path, name, rate, channels):
    samples = np.zeros((rate, channels))
    samples[:, -1] = 0.6 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)  # the first channel may be silent
    soundfile.write(path := str(tmp_path / name), samples, rate)
    seconds, faults = sound.measure_clips([path])
    heard = Clip(path).samples(16_000)
    assert (seconds[0], faults[0], len(heard), pitch(heard, 16_000)) == (1, "", 16_000, 440)
    assert heard.std() == pytest.approx(0.6 / 2**0.5 / channels, rel=0.06)


@pytest.mark.parametrize("ending", ["wav", "flac", "mp3"])
def test_a_file_cut_short_is_corrupt(tmp_path, ending):
    soundfile.write(path := tmp_path / f"a.{ending}", tones("abc " * 6, 16_000), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert sound.measure_clips([str(path)])[1][0] == sound.CORRUPT
    with pytest.raises(sound.BadClip):
        sound.decode(str(path))


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100, 48_000])
def test_an_mp3_file_that_states_no_length_is_corrupt_if_it_stops_inside_a_frame(tmp_path, rate):
    soundfile.write(path := tmp_path / "a.mp3", np.random.default_rng(0).uniform(-0.5, 0.5, rate), rate)
    whole = path.read_bytes().replace(b"Xing", bytes(4), 1)

    def fault(content, stated=None, **more):
        path.write_bytes(content)
        return sound.measure_clips([str(path)], stated, **more)[1][0]

    assert fault(whole) == fault(whole + b"TAG" + bytes(125)) == fault(whole + bytes(700)) == ""
    assert fault(whole[:-9]) == sound.CORRUPT and fault(whole[:-9], lenient=True) == ""
    passed = [cut for cut in range(len(whole) - 400, len(whole)) if not fault(whole[:cut], np.ones(1))]
    assert all(whole[cut : cut + 2] == whole[:2] for cut in passed)  # the next frame would have started there


def test_speed_and_noise_are_what_the_cell_says(tmp_path):
    soundfile.write(path := str(tmp_path / "a | b.wav"), 0.5 * np.sin(2 * np.pi * 400 * np.arange(8000) / 8000), 8000)
    fast = Clip.of(with_speed(path, 1.25)).samples(16_000)
    assert (len(fast), pitch(fast, 16_000)) == (12_800, 500)
    noisy = Clip.of(with_noise(with_speed(path, 1.25), 20, 7)).samples(16_000)
    assert 10 * np.log10(fast.var() / (noisy - fast).var()) == pytest.approx(20, abs=0.2)


@pytest.mark.parametrize(("rate", "bins", "size"), [(16_000, 80, 512), (8000, 40, 256)])
def test_log_mel_frames_equal_those_of_transformers(rate, bins, size):
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    samples = tones("abc a", rate) + np.random.default_rng(0).normal(0, 0.01, len(tones("abc a", rate))).astype("f")
    filters = mel_filter_bank(size // 2 + 1, bins, 0, rate / 2, rate, mel_scale="htk")
    window = window_function(rate // 40, "hann")
    theirs = spectrogram(
        samples, window, rate // 40, rate // 100, size, 2.0, pad_mode="constant", mel_filters=filters
    ).T
    theirs = np.log(np.maximum(theirs, theirs.max() * 1e-8))
    features = LogMel.of(rate, bins, 2)
    np.testing.assert_allclose(features(samples), (theirs - theirs.mean()) / theirs.std(), atol=1e-3)
    for count in (1, 399, 800, 1601, 3321):
        assert len(features(samples[:count])) == features.lengths(np.array([count / rate]))[0]


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({"language": "tr"}, "IŞIK İstanbul'da, ILIK!", "ışık istanbul'da ılık"),
        ({"language": "tr"}, "I\u0307zmir", "izmir"),
        ({"language": "az-Latn", "case": "upper"}, "ılık iki", "ILIK İKİ"),
        ({"language": "en"}, "I like İzmir", "i like izmir"),
        ({}, "“Don’t” — a well-known 'trick'…", "don't a well known trick"),
        ({}, "The dogs’ bowls: ‘It's mine,’ I say.", "the dogs' bowls it's mine i say"),
        ({"keep": "-", "replace": {"&": " and "}}, "Well-known R&D.", "well-known r and d"),
        ({"case": "keep", "punctuation": "keep"}, " Yes,\u00a0 Sir. ", "Yes, Sir."),
        ({}, "हिन्दी।", "हिन्दी"),
    ],
)
def test_normalisation(settings, text, expected):
    assert Normalizer(**settings)(text) == expected


def test_turkish_is_told_from_the_transcripts_and_the_setting_wins(tmp_path):
    path = write_table(tmp_path / "t.tsv", [row | {"sentence": "Irmak kıyısı"} for row in write_clips(tmp_path, 10)])
    settings = [*audio(path), "model.subsample=1"]
    assert inspect(*settings)["items"][0]["sentence"] == "ırmak kıyısı"
    assert inspect(*settings, "data.normalize.language=en")["items"][0]["sentence"] == "irmak kıyısı"


def test_the_vocabulary_is_that_of_the_normalised_training_transcripts(tmp_path):
    write_table(tmp_path / "train.tsv", [row | {"sentence": "Ab, c!"} for row in write_clips(tmp_path, 10)])
    write_table(tmp_path / "test.tsv", [row | {"sentence": "az"} for row in write_clips(tmp_path, 2, "test")])
    with prepare(*audio(tmp_path)) as prepared:
        assert set(prepared.encoding.tokenizer.words()[4:]) == set("ab c")


def test_no_clip_is_decoded_before_its_batch(clips, monkeypatch):
    decoded = []
    monkeypatch.setattr(effects, "decode", lambda path: decoded.append(path) or sound.decode(path))
    with prepare(*audio(clips), "refresh=augment", "refresh.workers=0", "padding.batch_size=4") as prepared:
        prepared.encode()
        step = next(steps_from(start := prepared.pipeline.start_of(0), prepared.pipeline.windows(start)))
        assert decoded == []
        assert len(prepared.pipeline.pad(Slot(step, 0)).rows) == len(decoded) == 4


def test_bad_clips_are_counted_and_named_and_too_many_stop_the_run(tmp_path):
    rows, folder = write_clips(tmp_path, 60), tmp_path / "clips"
    (folder / "clip0.wav").unlink()
    (folder / "clip1.wav").write_bytes(b"")
    soundfile.write(folder / "clip2.wav", np.zeros(0), 8000)
    (folder / "clip3.wav").write_bytes(b"<html>Not found</html>")
    rows[4]["sentence"], rows[5]["sentence"] = "abc " * 40, "?!"
    settings = [*audio(write_table(tmp_path / "t.tsv", rows)), "data.val_size=0", "data.test_size=0"]
    told = succeed("inspect", *settings).err
    assert all(f"clip{number}.wav" in told for number in range(5)) and "t.tsv, line 7" in told
    facts = inspect(*settings)
    dropped = {key.rpartition("/")[2]: count for key, count in facts.items() if key.startswith("data/dropped/")}
    assert dropped == {"missing_clip": 1, "empty_clip": 2, "corrupt_clip": 1, "transcript_too_long": 1, "no_words": 1}
    assert facts["data/train_rows"] == facts["epoch/items"] == 54
    assert "5 of 60 clips cannot be used" in refuse("inspect", *settings, "data.max_unusable=0.07")
    pathless = write_table(tmp_path / "pathless.tsv", rows[10:] + [{"path": "", "sentence": "a"}] * 10)
    assert "10 of 60 clips cannot be used" in refuse("inspect", *audio(pathless))


def test_a_transcript_needs_a_step_between_equal_characters(tmp_path):
    rows = write_clips(tmp_path, 20)
    for row, text in zip(rows, ["abcabc", "aabcab"], strict=False):
        soundfile.write(tmp_path / "clips" / row["path"], np.ones(880) / 2, 8000)  # 12 frames, so 6 steps
        row["sentence"] = text
    with prepare(*audio(write_table(tmp_path / "t.tsv", rows)), "data.val_size=0", "data.test_size=0") as prepared:
        assert {row["path"] for row in rows} - set(ids(prepared.corpus.train)) == {"clip1.wav"}


@pytest.mark.parametrize(
    "padding",
    [
        ["padding=fixed"],
        ["padding=longest", "padding.side=left"],
        ["padding.buckets=[0.2s,0.3s]"],
        ["padding.pad_to=max_length"],
    ],
    ids=lambda each: each[0],
)
def test_audio_is_never_cut(clips, padding):
    def frames(rows):
        return [soundfile.info(path).frames // 80 + 1 for path in rows["path"].to_pylist()]

    split = ["data.val_size=0", "data.test_size=0.4"]
    with prepare(*audio(clips), *SMALL, *split) as unlimited:
        lengths = frames(unlimited.corpus.train)
    with prepare(
        *audio(clips), *SMALL, *split, *padding, "padding.max_length=0.45s", "padding.batch_size=5"
    ) as prepared:
        assert prepared.corpus.dropped["over_max_length"] == sum(each > 45 for each in lengths) > 0
        batches = epoch_batches(prepared)
        trained = [length for batch in batches for length in batch.fields["path"].mask.sum(1)]
        assert sorted(trained) == sorted(each for each in lengths if each <= 45)
        assert padding != ["padding=fixed"] or {batch.fields["path"].values.shape[1:] for batch in batches} == {
            (45, 16)
        }
        tested = {
            row: n
            for batch in prepared.test.batches()
            for row, n in zip(batch.rows, batch.fields["path"].mask.sum(1), strict=True)
        }
        assert [tested[row] for row in range(len(tested))] == frames(prepared.corpus.test)
        assert max(tested.values()) > 45 and prepared.test.counts()["truncated_items"] == 0


def test_a_budget_in_seconds_holds_and_labels_are_padded_apart(clips):
    with prepare(*audio(clips), *SMALL, "padding.batch_tokens=2s", "padding.side=left") as prepared:
        batches = epoch_batches(prepared)
        assert 150 < max(batch.fields["path"].mask.size for batch in batches) <= 200
        for batch in batches:
            texts = batch.position.step.window.table["sentence"].take(batch.rows).to_pylist()
            assert batch.target.values.shape[1] == max(map(len, texts))
            assert [
                prepared.encoding.tokenizer.decode(row[: len(text)])
                for row, text in zip(batch.target.values, texts, strict=True)
            ] == texts


def test_a_duration_column_spares_the_headers_and_cuts_nothing(tmp_path, monkeypatch):
    rows = [row | {"length": len(tones(row["sentence"])) / 8000 - 0.03} for row in write_clips(tmp_path, 100)]
    opened, duration = [], sound._duration
    monkeypatch.setattr(sound, "_duration", lambda path: opened.append(path) or duration(path))
    with prepare(*audio(write_table(tmp_path / "t.tsv", rows)), *SMALL, "data.duration=length") as prepared:
        assert len(opened) == 20  # to see that the column holds seconds
        batch = first_batch(prepared)
        texts = prepared.corpus.train["sentence"].take(batch.rows.numpy()).to_pylist()
        assert batch.fields["path"].mask.sum(1).tolist() == [len(tones(text)) // 80 + 1 for text in texts]
    path = write_table(tmp_path / "ms.tsv", [row | {"length": round(row["length"] * 1000)} for row in rows])
    assert "not the clips' seconds" in refuse("inspect", *audio(path), "data.duration=length")


def test_augmentation_is_redrawn_each_epoch_and_repeatable(clips):
    def drawn(epoch, *settings):
        with prepare(*audio(clips), *SMALL, "refresh=augment", "padding.batch_size=64", *settings) as prepared:
            (batch,) = epoch_batches(prepared, epoch)
            field, order = batch.fields["path"], batch.rows.argsort()
            assert field.mask.sum(1).tolist() == batch.position.step.window.lengths[batch.rows, 0].tolist()
            return field.values[order][field.mask[order]].tobytes(), first_batch(prepared, prepared.corpus.val)

    (first, val), (second, other_val) = drawn(0), drawn(1)
    assert first == drawn(0)[0] and len({first, second, drawn(0, "seed=1")[0]}) == 3
    assert torch.equal(val.fields["path"].values, other_val.fields["path"].values)


def test_a_curriculum_starts_with_the_shorter_clips(clips):
    first, second = (inspect(*audio(clips), "refresh=curriculum", "--epoch", epoch) for epoch in (0, 1))
    assert 16 <= first["epoch/items"] < second["epoch/items"] == 32
    assert first["epoch/tokens"] / first["epoch/items"] < 0.8 * second["epoch/tokens"] / 32


def test_spec_augment_hides_stretches_and_bands_of_real_frames_only():
    mask = torch.arange(100) >= torch.tensor([[0], [60]] * 50)
    field = Padded(torch.ones(100, 100, 40), mask, side="left", bins=20)
    batch = Batch({"path": field}, {}, None, torch.arange(100), torch.ones(100), True)
    settings = {"time_masks": 1, "time_share": 0.1, "frequency_masks": 1, "frequency_share": 0.2}
    hidden = (
        spec_augment(batch, np.random.default_rng(0), Columns(audio=("path",)), **settings).fields["path"].values == 0
    )
    steps, bands = hidden.all(2), (hidden | ~mask[..., None]).all(1)
    assert torch.equal(hidden, steps[..., None] | (bands[:, None] & mask[..., None])) and not steps[~mask].any()
    assert (steps[::2].sum(1).max(), steps[1::2].sum(1).max(), bands[:, :20].sum(1).max()) == (10, 4, 4)
    assert torch.equal(bands[:, :20], bands[:, 20:]) and field.values.all()


def test_moving_the_data_changes_nothing_and_other_audio_changes_the_digest(clips, tmp_path):
    moved = shutil.copytree(clips.parent, tmp_path / "moved") / clips.name
    with prepare(*audio(clips)) as here, prepare(*audio(moved)) as there:
        assert (here.corpus.digest, ids(here.corpus.test)) == (there.corpus.digest, ids(there.corpus.test))
    soundfile.write(moved.parent / "clips" / "clip0.wav", tones("abc abc abc"), 8000)
    assert inspect(*audio(moved))["data/digest"] != here.corpus.digest
    (moved.parent / "clips").rename(moved.parent / "wavs")
    assert "data.clips" in refuse("inspect", *audio(moved))
    assert inspect(*audio(moved), "data.clips=wavs")["data/train_rows"] == 32


@pytest.mark.parametrize("origin", ["path", "hub"])
def test_clips_inside_a_table(tmp_path, monkeypatch, origin):
    import datasets

    def encoded(text):
        soundfile.write(file := io.BytesIO(), tones(text), 8000, format="FLAC")
        return {"bytes": file.getvalue(), "path": "same name.flac"}

    texts = {"train": [a + b + c for a in "abc" for b in "abc" for c in ("", " a")], "test": ["c", "ab ba"]}
    (folder := tmp_path / "set").mkdir()
    schema = datasets.Features({"audio": datasets.Audio(), "text": datasets.Value("string")}).arrow_schema
    for split, each in texts.items():
        pq.write_table(pa.table({"audio": list(map(encoded, each)), "text": each}, schema), folder / f"{split}.parquet")
    for name in "load_dataset", "load_dataset_builder":
        load = partial(getattr(datasets, name), str(folder), cache_dir=str(tmp_path / "hf"))
        monkeypatch.setattr(datasets, name, lambda *_, load=load, **__: load())
    path = folder if origin == "path" else "someone/clips"
    with prepare("data=audio", f"data.path={path}", f"cache_dir={tmp_path / 'cache'}") as prepared:
        test = prepared.corpus.test
        assert (prepared.corpus.origin, test["text"].to_pylist()) == (origin, texts["test"])
        for path, text in zip(test["audio"].to_pylist(), texts["test"], strict=True):
            assert path.startswith(str(tmp_path / "cache"))
            np.testing.assert_allclose(sound.decode(path)[0], tones(text), atol=1e-4)


def test_common_voice_reads_the_official_tables_alone(tmp_path):
    rows = write_clips(tmp_path, 14)
    rows[0]["sentence"], rows[1]["sentence"], rows[3]["sentence"] = '"Ab', '"C ""I"""', 'b"'
    parts = {
        "train": rows[:8],
        "dev": rows[8:10],
        "test": rows[10:13],
        "validated": rows[:13],
        "invalidated": rows[13:],
    }
    for name, part in parts.items():
        lines = [f"{name}{n}\t{row['path']}\t{row['sentence']}\ttr\n" for n, row in enumerate(part)]
        (tmp_path / f"{name}.tsv").write_text("".join(["client_id\tpath\tsentence\tlocale\n", *lines]))
    (tmp_path / "clip_durations.tsv").write_text("clip\tduration[ms]\nclip9.wav\t444\n")
    with prepare("data=common_voice", f"data.path={tmp_path}") as prepared:
        corpus = prepared.corpus
        assert [ids(each) for each in (corpus.train, corpus.val, corpus.test)] == [
            [row["path"] for row in parts[name]] for name in ("train", "dev", "test")
        ]
        assert corpus.train["sentence"].to_pylist()[:2] == ['"Ab', 'C "I"']
        assert prepared.encoding.target.normalizer('C "I"') == "c ı"
        assert corpus.val["_seconds"].to_pylist() == [len(tones(rows[8]["sentence"])) / 8000, 0.444]
    assert f"data.path={tmp_path.parent}/" in refuse("inspect", "data=common_voice", f"data.path={tmp_path.parent}")


def test_common_voice_without_official_tables_is_split_by_speaker(real_data):
    with prepare("data=common_voice", f"data.path={real_data / 'common_voice/tr'}", "data.extra=client_id") as prepared:
        splits = prepared.corpus.train, prepared.corpus.val, prepared.corpus.test
        speakers = [set(each["client_id"].to_pylist()) for each in splits]
        assert (
            sum(map(len, splits)) == 100
            and all(speakers)
            and sum(map(len, speakers)) == len(set.union(*speakers)) == 67
        )


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("data.text=sentence", "data.target"),
        ("data.task=multiclass", "data.target=NAME"),
        ("padding.truncate=tail", "never cut"),
        ("padding.max_length=10", "write seconds as in 15s"),
        ("padding=packed padding.max_length=5s", "language models"),
        ("data.mel_bins=400", "Lower it"),
        ("data.normalize.language=Turkish", "such as tr"),
        ("data.normalize.cases=upper", "data.normalize.case"),
        ("model.pooling=mean", "cannot apply to speech"),
        ("model.subsample=20", "model.subsample"),
        ("refresh.transforms=[runner.data.transforms.text.token_dropout]", "no text column"),
    ],
)
def test_what_cannot_apply_to_speech_is_refused(clips, tmp_path, setting, told):
    assert told in refuse(*audio(clips), *setting.split(), f"hydra.run.dir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ("data.task=ctc", "data=audio"),
        ("model.subsample=2", "without audio"),
        ("refresh.transforms=[runner.data.transforms.audio.add_noise]", "no audio"),
    ],
)
def test_what_is_for_speech_is_refused_for_text(reviews, tmp_path, setting, told):
    assert told in refuse(*table(reviews), *QUIET, setting, f"hydra.run.dir={tmp_path}")
