"""What a user of `datasets` and pandas owns: loaded rows, saved folders, features, and the hub's cache."""

import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
import soundfile
from server_support import remote
from source_support import run_context
from stream_support import lines
from support import TINY, read_csv, slow_but, succeed, train

from runner.data.cache import Cache
from runner.data.corpus import Columns, WindowRequest
from runner.data.files import in_memory
from runner.data.new_rows import NewRows
from runner.data.parsers.clips import Audio
from runner.data.parsers.table import Table
from runner.data.parsers.text import Text
from runner.data.streams import stream
from runner.errors import UsageError

MOODS = datasets.ClassLabel(names=["sad", "happy"])  # not in the order of the alphabet


@pytest.fixture
def context(tmp_path):
    return lambda rows=None: run_context(Cache(tmp_path / "cache"), rows)


@pytest.fixture
def frame():
    number = np.arange(60)
    return pd.DataFrame(
        {
            "id": [f"r{n}" for n in number],
            "review": [None if n == 7 else f"{'good' if n % 2 else 'bad'}, w{n}" for n in number],
            "mood": [None if n == 5 else "happy" if n % 2 else "sad" for n in number],
            "stars": np.where(number == 9, np.nan, number % 3),
            "liked": number % 2 == 1,
            "price": number / 7,
            "weight": np.where(number % 9, number / 3, np.nan),
            "shop": pd.Categorical([None if n % 11 == 0 else "abc"[n % 3] for n in number]),
            "floor": np.where(number % 13, number % 4, np.nan),
            "new": number % 5 == 0,
        }
    )


def labelled(labels, feature=MOODS, word="row"):
    columns = {"text": [f"{word} {n}" for n in range(len(labels))], "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(text=datasets.Value("string"), label=feature))


def opened(context, **keys):
    return Table(context=context, **{"text": "text", "target": "label"} | keys).open()


def pairs(corpus, *names):
    rows = pa.concat_tables([corpus.train, corpus.val, corpus.test]).select(names)
    return sorted(zip(*rows.to_pydict().values(), strict=True))


@pytest.mark.parametrize("target", slow_but(["mood", "stars", "liked", "price"], "mood"))
def test_the_same_rows_give_the_same_digest_and_weights_however_they_come(frame, tmp_path, monkeypatch, target):
    frame.to_csv(tmp_path / "rows.csv", index=False)
    dataset = datasets.Dataset.from_pandas(frame.astype({"shop": object}))
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    keys = ["data=table", "data.text=review", f"data.target={target}", "data.numeric=weight"]
    keys += ["data.categorical=[shop,floor,new]", *TINY, "trainer.max_epochs=1"]
    outcomes, open_table = [], Table.open
    for name, rows in {"rows.csv": None, "saved": None, "frame": frame, "dataset": dataset}.items():
        passing = lambda self, rows=rows: open_table(replace(self, context=replace(self.context, rows=rows)))  # noqa: E731
        monkeypatch.setattr(Table, "open", passing)
        folder = train(tmp_path / f"run_{name}", *keys, *[f"data.path={tmp_path / name}"] * (rows is None))
        results, ids = folder.results(), [row["id"] for row in read_csv(folder.predictions_file)]
        assert results["data/origin"] == ("path" if rows is None else "python")
        outcomes.append((results["data/digest"], results["weights/digest"], ids))
    assert outcomes == [outcomes[0]] * 4
    if target == "mood":
        outputs = (succeed("predict", folder.path, tmp_path / name).out for name in ("rows.csv", "saved"))
        pd.testing.assert_frame_equal(*(pd.read_csv(io.StringIO(each)) for each in outputs), atol=1e-6)


def test_a_dataset_is_read_as_it_was_shuffled_and_selected_and_is_left_as_it_was(context):
    rows = labelled([0, 1] * 40).shuffle(seed=1).select(range(50)).with_format("numpy", columns=["label"])
    plain = rows.with_format(None)
    assert opened(context(rows)).head["text"].to_pylist() == list(plain["text"])
    assert rows.format["type"] == "numpy"
    assert opened(context(plain.to_iterable_dataset())).digest == opened(context(rows)).digest


def test_a_frame_may_have_mixed_cells_and_its_ids_in_the_index(context):
    frame = pd.DataFrame({"text": [n if n % 2 else f"t{n}" for n in range(40)], "label": [0, 1] * 20, 3: object()})
    head = opened(context(frame.set_axis(pd.Index(range(100, 140), name="id")))).head
    assert head.slice(0, 2).to_pydict() == {"text": ["t0", "1"], "label": ["0", "1"], "_id": ["100", "101"]}


@pytest.mark.parametrize(
    "rows, keys, message",
    [
        ({"text": ["a"], "label": [1]}, {}, "pandas.DataFrame"),
        (labelled([0, 1]), {"path": "a.csv"}, "does not go with data="),
        (labelled([0, 1]), {"separator": "tab"}, "data.separator does not apply"),
        (labelled([0, 1]), {"text": "txet"}, "the Dataset has no column 'txet'"),
        (labelled([0, 1]).with_transform(dict), {}, "would not be applied"),
        ({"en": labelled([0, 1]), "de": labelled([0, 1])}, {}, "data.split"),
        (None, {"origin": "python"}, "call runner.train again"),
    ],
)
def test_rows_that_cannot_be_used_are_refused(context, rows, keys, message):
    with pytest.raises(UsageError, match=message):
        opened(context(rows), **keys)


def test_class_labels_keep_their_names_and_order_in_objects_and_files(context, tmp_path):
    rows = labelled([0, 1, 1] * 20 + [-1])
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "rows.parquet")
    pyarrow.feather.write_feather(rows.data.table, tmp_path / "rows.feather")
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "saved")
    files = ["saved", "rows.parquet", "rows.feather", "packed.zip"]
    for corpus in opened(context(rows)), *(opened(context(), path=str(tmp_path / name)) for name in files):
        assert (corpus.labels, corpus.dropped) == (("sad", "happy"), {"missing_target": 1})
        assert pairs(corpus, "text", "label") == sorted((f"row {n}", "happy" if n % 3 else "sad") for n in range(60))
    assert opened(context(rows), labels=[1, 0]).labels == ("happy", "sad")
    assert pairs(opened(context(rows), task="regression"), "label") == [(0,)] * 20 + [(1,)] * 40


def test_a_model_predicts_on_class_labels_as_it_was_trained_on_them(tmp_path):
    labelled([1, 0]).to_parquet(path := str(tmp_path / "rows.parquet"))
    (rows,) = NewRows().read([path], Columns(categorical=("label",)), {})
    assert rows["label"].to_pylist() == ["happy", "sad"]


def test_each_split_is_read_with_its_own_names(context):
    test = labelled([0] * 5, datasets.ClassLabel(names=["happy", "sad"]), "held")
    corpus = opened(context({"train": labelled([0, 1] * 20), "test": test, "unsupervised": labelled([-1] * 9)}))
    assert corpus.test["label"].to_pylist() == ["happy"] * 5 and not corpus.dropped


def test_a_list_of_class_labels_is_multilabel(context):
    feature = datasets.List(datasets.ClassLabel(names=["joy", "anger", "fear"]))
    corpus = opened(context(labelled([[0, 2], [], [1], [2]] * 10 + [None, [-1]], feature)))
    assert (corpus.task, corpus.labels, corpus.dropped) == (
        "multilabel",
        ("joy", "anger", "fear"),
        {"missing_target": 2},
    )
    flags = corpus.head.select(corpus.labels).slice(0, 4).to_pydict()
    assert flags == {"joy": [1, 0, 0, 0], "anger": [0, 0, 1, 0], "fear": [1, 0, 0, 1]}


@pytest.mark.parametrize("feature", [MOODS, datasets.Value("int64"), datasets.Value("float32")])
def test_a_held_out_split_of_minus_ones_is_unlabelled(context, tmp_path, feature):
    values = [n / 8 for n in range(60)] if feature == datasets.Value("float32") else [0, 1] * 30
    splits = {"train": labelled(values, feature), "test": labelled([-1] * 9, feature, "hidden")}
    for name, rows in splits.items():
        rows.to_csv(tmp_path / f"{name}.csv")
    for corpus in opened(context(splits)), opened(context(), path=str(tmp_path)):
        assert corpus.dropped == {"unlabelled": 9} and len(corpus.test) == 6 and "-1" not in corpus.labels


def test_minus_one_is_a_label_where_training_has_it(context):
    number = datasets.Value("int64")
    splits = {"train": labelled([-1, 1] * 30, number), "test": labelled([-1] * 9, number, "held")}
    assert opened(context(splits)).test["label"].to_pylist() == ["-1"] * 9


def test_a_saved_folder_is_only_the_shards_that_it_lists(context, tmp_path):
    splits = datasets.DatasetDict(train=labelled([0, 1] * 30), test=labelled([0, 1] * 4, word="held"))
    splits.save_to_disk(folder := tmp_path / "saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk(folder).map(lambda row: {"text": "mapped"})
    assert list(folder.glob("train/cache-*.arrow"))
    assert opened(context(), path=str(folder)).digest == opened(context(splits)).digest
    texts = [Text(name="text", context=context(), path=str(folder)), Text(name="text", context=context(splits))]
    assert len({source.open().digest for source in texts}) == 1
    shard = folder / "train/data-00001-of-00003.arrow"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(UsageError, match="damaged or cut short"):
        opened(context(), path=str(folder))
    shard.unlink()
    with pytest.raises(UsageError, match=f"{shard.name}, which is missing"):
        opened(context(), path=str(folder))


@pytest.mark.parametrize("kind", ["iterable", "dataset", "saved"])
def test_a_stream_of_rows_goes_on_exactly_from_any_cursor(context, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stream, "SURVEY_BYTES", 1)
    monkeypatch.setattr("runner.data.streams.survey._TURN_BYTES", 2000)
    monkeypatch.setattr(in_memory, "_ROWS_IN_SHARD", 400)
    texts = lines("a", 1500)
    rows, keys = datasets.Dataset.from_dict({"text": texts}), {"val_size": 0, "test_size": 0, "epoch_rows": 500}
    keys["shuffle_gb"] = 0  # so that these rows are read, and not a copy of them
    if kind == "iterable":
        rows = rows.to_iterable_dataset(3).map(lambda row: row).shuffle(seed=0, buffer_size=200)
    elif kind == "saved":
        rows = rows.save_to_disk(keys.setdefault("path", str(tmp_path / "saved")), num_shards=2)

    def window(corpus, epoch, cursor):
        return corpus.window(WindowRequest(0, epoch, 0, 0, cursor, {}, None))

    source = Text(name="text", context=context(rows), **keys)
    corpus, cursor, seen = source.open(), None, []
    assert len(corpus.train) < 100
    for epoch in range(3):
        straight, resumed = window(corpus, epoch, cursor), window(source.open(), epoch, cursor)
        assert resumed.rows == straight.rows
        cursor, seen = straight.cursor_after, seen + straight.rows["text"].to_pylist()
    assert sorted(seen) == sorted(texts)


def clip(number):
    soundfile.write(file := io.BytesIO(), np.sin(np.arange(4000 + 80 * number) / 5) / 2, 8000, format="WAV")
    return file.getvalue()


def audio_folder():
    files = {}
    for split, numbers in {"train": range(12), "test": range(12, 15)}.items():
        files |= {f"{split}/{n}.wav": clip(n) for n in numbers}
        rows = "".join(f"{n}.wav,{'a' * (n + 1)}\n" for n in numbers)
        files[f"{split}/metadata.csv"] = f"file_name,transcription\n{rows}".encode()
    return files


def test_speech_comes_from_a_dataset_its_saved_folder_and_an_audio_folder(context, tmp_path):
    schema = datasets.Features(audio=datasets.Audio(), text=datasets.Value("string")).arrow_schema
    columns = {"audio": [{"bytes": clip(n), "path": None} for n in range(15)], "text": ["a" * n for n in range(1, 16)]}
    rows = datasets.Dataset(pa.table(columns, schema))
    rows.save_to_disk(tmp_path / "saved")
    for name, body in audio_folder().items():
        (file := tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(body)
    sources = [Audio(task="ctc", context=context(), path=str(tmp_path / name)) for name in ("saved", "folder")]
    for source in *sources, Audio(task="ctc", context=context(rows.shuffle(seed=0))):
        corpus = source.open()
        found = pairs(corpus, corpus.columns.target[0], "_seconds")
        assert found == [("a" * (n + 1), pytest.approx(0.5 + n / 100)) for n in range(15)]


def test_the_wait_after_a_429_is_the_one_in_the_rate_limit_header(server, waits, monkeypatch):
    handler, limit = server.RequestHandlerClass, {"RateLimit": '"resolvers";r=0;t=250'}
    answer = handler.answer
    monkeypatch.setattr(
        handler, "answer", lambda self, code, headers, *body: answer(self, code, headers | limit, *body)
    )
    server.faults = iter([429, 503])
    assert remote(f"{server.url}/a.txt").epoch_rows == 1500
    assert waits == [251, 7]


_HUB_SESSION = """
import json, sys
import datasets
from runner.data.parsers.clips import Audio
from runner.data.cache import Cache
from runner.data.context import Context
from runner.tasks.kinds import target_reader
from runner.data.new_rows import NewRows
from runner.data.parsers.table import Table
from runner.data.parsers.text import Text

datasets.config.USE_PARQUET_EXPORT = False  # that service has another address than the stand-in
for line in sys.stdin:
    kind, keys = json.loads(line)
    try:
        if kind == "load_dataset":
            print(json.dumps(list(datasets.load_dataset(**keys))), flush=True)
            continue
        corpus = globals()[kind](context=Context(Cache(sys.argv[1]), None, target_reader), **keys).open()
        print(json.dumps([corpus.origin, corpus.labels, len(corpus.test), corpus.digest]), flush=True)
    except Exception as error:
        print(json.dumps(f"{type(error).__name__}: {error}"), flush=True)
"""


def publish(server, repo, files):
    commit = "c" * 40
    tree = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
    folders = {name.rpartition("/")[0] for name in files} - {""}
    tree += [{"type": "directory", "path": name, "oid": commit} for name in folders]
    info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    answers = {"": info, f"/revision/{commit}": info, f"/tree/{commit}": tree, f"/paths-info/{commit}": tree}
    answers |= {f"/tree/{commit}/{name}": [each for each in tree if f"{name}/" in each["path"]] for name in folders}
    server.files |= {f"/api/datasets/{repo}{route}": json.dumps(answer).encode() for route, answer in answers.items()}
    for revision in "main", commit:
        server.files |= {f"/datasets/{repo}/resolve/{revision}/{name}": body for name, body in files.items()}


def test_the_hub_serves_the_splits_in_use_and_its_cache_serves_when_it_does_not(server, tmp_path):
    def parquet(rows):
        rows.to_parquet(file := io.BytesIO())
        return file.getvalue()

    def card(**paths):
        splits = json.dumps([{"split": split, "path": path} for split, path in paths.items()])
        return {"README.md": f"---\nconfigs:\n- config_name: default\n  data_files: {splits}\n---\n".encode()}

    files = {"a.parquet": parquet(labelled([0, 1] * 30)), "b.parquet": parquet(labelled([0, 1] * 4, word="held"))}
    unused = card(train="a.parquet", test="b.parquet", unsupervised="c.parquet") | {"c.parquet": b"never read"}
    publish(server, "owner/moods", files | unused)
    publish(server, "owner/corpus", files | card(train="a.parquet", test="b.parquet"))
    publish(server, "owner/clips", audio_folder() | card(train="train/*", test="test/*"))
    publish(server, "owner/script", {"README.md": b"Moods", "script.py": b"pass"})
    table = {"text": "text", "target": "label", "fallback": "sample", "sample": "builtins.print"}
    asked = [
        ("Table", table | {"hub": "owner/moods"}),
        ("Table", table | {"hub": "owner/corpus", "hub_files": ["a.parquet"]}),
        ("Audio", {"path": "owner/clips", "task": "ctc"}),
        ("Text", {"name": "text", "hub": "owner/corpus"}),
    ]
    # The hub's client reads its address once, at import, so it gets a process of its own.
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
    command = [sys.executable, "-c", _HUB_SESSION, str(tmp_path / "cache")]

    def ask(requests, offline="0"):
        given = "".join(json.dumps(each) + "\n" for each in requests)
        env = os.environ | hub | {"HF_HUB_OFFLINE": offline}
        done = subprocess.run(command, input=given, env=env, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    others = [("Table", table | {"path": "owner/script"}), ("load_dataset", {"path": "owner/corpus"})]
    *online, script, _ = ask(asked + others)
    moods = ["sad", "happy"]
    assert [each[:3] for each in online] == [["hub", moods, 8], ["hub", moods, 6], ["hub", [], 3], ["hub", [], 8]], (
        online
    )
    assert not [path for path in server.logins if path.endswith("c.parquet")]
    assert script.startswith("UsageError") and "trying again will not help" in script
    assert ask(asked, offline="1") == online
    server.faults = iter(lambda: 429, None)
    assert ask(asked[:3]) == online[:3]
