"""Each way in which a learned row could be scored, and the keys that say which rows are trained on."""

import csv
import gzip
import itertools
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import soundfile
import stream_support
import yaml
from rank_support import succeed_as_ranks
from speech_support import audio, write_clips, write_table
from support import TESTS, read_csv, refuse, succeed, train

from runner.config.build import build_source
from runner.config.compose import compose
from runner.config.overrides import quote_overrides
from runner.data.seen import add_streamed
from runner.data.streams import shuffled
from runner.errors import UsageError, require
from runner.inference import lineage
from runner.launch.open_data import OpenData
from runner.launch.spec import RunSpec
from runner.runs.folder import RunFolder
from runner.training.loop import callback

QUIET = ["logger=none", "trainer=cpu", "baseline.linear=false"]
QUICK = [*QUIET, "model.embedding=8", "model.hidden=8", "trainer.max_epochs=1"]


def opened(*overrides):
    return OpenData().open(RunSpec.build(compose(quote_overrides(list(map(str, overrides)), sweep=False))))[1]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return path


def coin_flips(count, seed=0):
    rng = random.Random(seed)
    texts = [" ".join(f"w{rng.randrange(300)}" for _ in range(8)) for _ in range(count)]
    return [
        {"text": text, "label": rng.choice("ab"), "shop": rng.choice("xyz"), "user": rng.randrange(40)}
        for text in texts
    ]


def table(path):
    return ["data=table", f"data.path={path}", "data.text=text", "data.target=label"]


def ids(corpus, *splits):
    return {name for split in splits for name in getattr(corpus, split)["_id"].to_pylist()}


def splits(corpus):
    return {name: split for split in ("train", "val", "test") for name in ids(corpus, split)}


def stored_ids(run, *splits):
    return {row["id"] for row in read_csv(run / "rows/split.csv") if row["split"] in splits}


def evaluate(*arguments):
    return json.loads(succeed("evaluate", *arguments, "--json").out)


@pytest.fixture(scope="module")
def flips(tmp_path_factory):
    return write(tmp_path_factory.mktemp("flips") / "flips.csv", coin_flips(400))


@pytest.fixture(scope="module")
def first(flips):
    """A run that has learned its training rows by heart. With no validation rows, its last weights are kept."""
    keys = ["model.embedding=16", "model.hidden=16", "trainer.max_epochs=6", "data.val_size=0", "data.test_size=0.4"]
    return train(flips.parent / "first", *table(flips), *QUIET, *keys).path


# evaluate


def test_training_rows_are_scored_apart_and_only_they_beat_chance(first, flips):
    scores, results = evaluate(first, flips), json.loads((first / "results.json").read_text())
    assert (scores["data/seen_rows"], scores["data/test_rows"]) == (240, 160)
    assert scores["seen/auc"] > 0.9 and abs(scores["test/auc"] - 0.5) < 0.12
    assert scores["test/auc"] == pytest.approx(results["test/auc"], abs=1e-4)


def test_a_row_is_known_in_another_file_case_and_column(first, flips, tmp_path):
    rows = [row for number, row in enumerate(read_csv(flips)) if str(number) in stored_ids(first, "train")][:30]
    learned = [{"body": f" {row['text'].upper()}", "label": row["label"]} for row in rows]
    new = [{"body": row["text"], "label": row["label"]} for row in coin_flips(20, seed=1)]
    scores = evaluate(first, write(tmp_path / "both.csv", new + learned), "data.text=body")
    assert (scores["data/seen_rows"], scores["data/test_rows"]) == (30, 20)
    scores = evaluate(first, write(tmp_path / "learned.csv", learned), "data.text=body")
    assert scores["data/test_rows"] == 0 and not any(key.startswith("test/") for key in scores)


def test_a_bare_model_holds_no_record_and_says_so(first, flips, tmp_path):
    bare = shutil.copytree(first / "model", tmp_path / "model")
    assert not list(bare.rglob("*.arrow"))
    outcome = succeed("evaluate", bare, flips, "--json")
    assert "no record of the rows" in outcome.err and json.loads(outcome.out)["data/test_rows"] == 400
    assert evaluate(first / "model", flips)["data/seen_rows"] == 240


def test_a_published_test_split_stays_whole_and_its_twins_are_counted(tmp_path):
    rows = coin_flips(80)
    write(tmp_path / "data/train.csv", rows[:60])
    write(tmp_path / "data/test.csv", [row | {"text": row["text"].upper()} for row in rows[:5]] + rows[60:])
    keys = [*table(tmp_path / "data"), "data.val_size=0"]
    outcome = succeed(*keys, *QUICK, f"hydra.run.dir={tmp_path / 'run'}")
    assert "5 of the 25 test rows have a twin among the training rows" in outcome.out
    assert evaluate(tmp_path / "run", tmp_path / "data/test.csv")["data/test_rows"] == 25
    assert evaluate(tmp_path / "run", tmp_path / "data/train.csv")["data/seen_rows"] == 60
    assert opened(*keys, f"init_from={tmp_path / 'run'}", "data.limit=30").facts()["data/test_twins"] == 5


def test_rows_without_text_are_known_by_their_ids_in_the_same_file_alone(flips, tmp_path):
    keys = ["data=table", f"data.path={flips}", "data.categorical=shop", "data.target=label"]
    run = train(tmp_path / "run", *keys, *QUIET, "trainer.max_epochs=1")
    assert evaluate(run.path, flips)["data/seen_rows"] == 320
    assert evaluate(run.path, write(tmp_path / "new.csv", coin_flips(400, seed=1)))["data/test_rows"] == 400


# init_from


@pytest.mark.parametrize(
    "change", ["data.split_seed=1", "data.categorical=shop", "data.folds=3 data.fold=0 data.split_seed=1"]
)
def test_a_later_run_holds_out_no_row_that_the_first_learned(first, flips, change):
    keys, learned = [*table(flips), *change.split()], stored_ids(first, "train")
    assert learned & ids(opened(*keys, f"init_from={first}", "data.hold_out_seen=true"), "test")
    later = opened(*keys, f"init_from={first}", "data.val_size=0")
    assert len(later.test) > 30 and learned.isdisjoint(ids(later, "test"))
    assert len(later.train) + len(later.test) == 400


def test_a_split_with_no_unseen_row_is_refused(first, flips):
    with pytest.raises(UsageError, match="leaves no test row that it has not learned"):
        opened(*table(flips), f"init_from={first}", "data.folds=5", "data.fold=3", "data.val_size=0")
    with pytest.raises(UsageError, match="trained on 240 of the 400 test rows"):
        other = write(flips.parent / "other.csv", coin_flips(50, seed=2))
        opened(*table(other), f"data.test_path={flips}", f"init_from={first}")


def test_a_grandchild_knows_the_rows_of_both_ancestors_and_predict_finds_its_test_rows(first, flips, tmp_path):
    other = write(tmp_path / "other.csv", coin_flips(60, seed=3))
    second = train(tmp_path / "second", *table(other), *QUIET, "trainer.max_epochs=1", f"init_from={first}")
    both = [{"body": row["text"], "label": row["label"]} for row in read_csv(flips) + read_csv(other)]
    keys = [*table(write(tmp_path / "both.csv", both)), "data.text=body", "data.split_seed=5"]
    third = train(tmp_path / "third", *keys, *QUIET, "trainer.max_epochs=0", f"init_from={second.path}")
    learned = stored_ids(first, "train") | {str(400 + int(name)) for name in stored_ids(second.path, "train")}
    assert learned.isdisjoint(stored_ids(third.path, "val", "test")) and abs(third.results()["test/auc"] - 0.5) < 0.12
    shutil.rmtree(second.path)
    predicted = {line.partition(",")[0] for line in succeed("predict", third.path).out.splitlines()[1:]}
    assert predicted == stored_ids(third.path, "test")
    assert evaluate(third.path, tmp_path / "both.csv")["data/seen_rows"] == len(learned)  # it took no step itself


def test_a_fork_carries_the_record_of_its_parents_ancestors(first, flips, tmp_path):
    other = write(tmp_path / "other.csv", coin_flips(60, seed=3))
    parent = train(tmp_path / "parent", *table(other), *QUIET, "trainer.max_epochs=1", f"init_from={first}")
    succeed("fork", parent.path, "trainer.max_epochs=2", f"hydra.run.dir={tmp_path / 'fork'}")
    assert evaluate(tmp_path / "fork", flips)["data/seen_rows"] == 240
    assert evaluate(tmp_path / "fork", other)["data/seen_rows"] == len(stored_ids(parent.path, "train"))


def test_text_that_a_language_model_has_read_is_counted_and_allowed(flips, tmp_path):
    reader = train(tmp_path / "lm", "data=text", f"data.path={flips}", "data.split_seed=7", "model=gru", *QUICK)
    later = opened(*table(flips), f"init_from={reader.path}")
    assert splits(later) == splits(opened(*table(flips)))
    held_out = {str(int(name.rpartition(":")[2]) - 1) for name in stored_ids(reader.path, "val", "test")}
    assert later.facts()["data/test_text_seen"] == len(ids(later, "test") - held_out) > 20


@pytest.mark.parametrize("run", ["format_1/finished", "format_2/table/finished"])
def test_a_run_that_stored_no_record_has_its_data_read_again(run):
    data = (TESTS / run.partition("/")[0]) / "reviews.csv"
    results = json.loads((TESTS / run / "results.json").read_text())
    assert evaluate(TESTS / run, data)["data/seen_rows"] == results["data/train_rows"]
    keys = ["data=table", f"data.path={data}", "data.text=review", "data.target=mood", "data.split_seed=3"]
    later = opened(*keys, f"init_from={TESTS / run}")
    assert ids(later, "test") == {row["id"] for row in read_csv(TESTS / run / "predictions.csv")}


def test_a_run_that_stored_only_ids_is_found_in_data_that_has_grown(tmp_path):
    run, rows = TESTS / "format_2/table/finished", read_csv(TESTS / "format_2/reviews.csv")
    more = [row | {"id": f"new{number}", "review": f"{row['review']} again"} for number, row in enumerate(rows[:20])]
    scores = evaluate(run, write(tmp_path / "grown.csv", more + rows))
    assert scores["data/seen_rows"] == len(stored_ids(run, "train"))
    assert "cannot be read as it was" in succeed("evaluate", run, write(tmp_path / "other.csv", more)).err


def test_a_stored_run_keeps_the_rules_that_it_was_split_by(tmp_path):
    rows = [
        row | {"review": row["text"], "mood": row["label"], "set": "train" if n % 2 else "test"}
        for n, row in enumerate(coin_flips(100))
    ]
    path = write(tmp_path / "a.csv", rows + [row | {"review": row["review"].upper()} for row in rows])
    stored = RunFolder(TESTS / "format_2/table/interrupted").config() | {"cache_dir": tmp_path / "cache"}
    corpus = build_source(stored | {"data": stored["data"] | {"path": str(path)}}).open()
    split_of = splits(corpus)
    assert len(corpus.test) < 50 and any(split_of[str(n)] != split_of[str(100 + n)] for n in range(100))
    assert RunFolder(TESTS / "format_2/text/interrupted").config()["data"]["shuffle_gb"] == 0
    for init_from in (None, "earlier"):  # only a run that started from another can have held out learned rows
        written = yaml.safe_load((TESTS / "format_2/table/interrupted/config.yaml").read_text())
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(written | {"init_from": init_from}))
        assert RunFolder(tmp_path).config()["data"]["hold_out_seen"] == bool(init_from)


# Copies


@pytest.mark.parametrize("keys", ["", "data.limit=300", "data.folds=4 data.fold=1"])
def test_copies_share_a_split_and_no_other_row_moves(tmp_path, keys):
    rows = coin_flips(400)
    spellings = [str.upper, lambda text: f" {text}\t", lambda text: text.replace(" ", "\u00a0 ")]
    rows += [row | {"text": spellings[number % 3](row["text"])} for number, row in enumerate(rows[:200])]
    data = [*table(write(tmp_path / "copies.csv", rows)), *keys.split()]
    before, now = splits(opened(*data, "data.copies=exact")), splits(opened(*data))

    def crossing(split_of):
        return sum(len({split_of.get(str(row)) for row in (n, 400 + n)} - {None}) > 1 for n in range(200))

    assert crossing(before) > 10 and crossing(now) == 0 and now.keys() == before.keys()
    assert all(now[name] == before[name] for name in now if 200 <= int(name) < 400)
    assert Counter(now.values())["test"] == pytest.approx(Counter(before.values())["test"], rel=0.3)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_mixture_without_text_keeps_its_training_rows(tmp_path, names):
    paths = {name: write(tmp_path / f"{name}.csv", coin_flips(200, ord(name))) for name in names}
    sources = [f"+data.sources.{name}.path={path}" for name, path in paths.items()]
    corpus = opened("data=mix", *sources, "data.categorical=shop", "data.target=label")
    assert not corpus.dropped and len(corpus.train) == pytest.approx(160 * len(names), abs=3)


def test_held_out_rows_keep_their_groups(flips):
    users = [row["user"] for row in read_csv(flips)]
    for keys in (
        table(flips),
        ["data=mix", f"+data.sources.a.path={flips}", *table(flips)[2:], "+data.sources.a.group=user"],
    ):
        corpus = opened(*keys, *["data.group=user"] * (keys[0] == "data=table"))
        theirs = [users[int(name.rpartition("/")[2])] for name in corpus.test["_id"].to_pylist()]
        pairs = set(zip(theirs, corpus.groups("test").tolist(), strict=True))
        assert len(pairs) == len(set(theirs)) == len(set(corpus.groups("test"))) < len(theirs)
    assert opened(*table(flips)).groups("test") is None


def test_a_clip_is_known_by_its_sound_and_a_resume_refuses_another(tmp_path):
    rows = [row for row in write_clips(tmp_path, 60) if len(row["sentence"]) > 4]
    for row in rows[:]:
        shutil.copy(tmp_path / "clips" / row["path"], tmp_path / "clips" / f"copy_{row['path']}")
        rows.append(row | {"path": f"copy_{row['path']}"})
    keys = [*audio(write_table(tmp_path / "clips.tsv", rows)), "data.val_size=0.3", "data.mel_bins=8", *QUICK]
    split_of = splits(opened(*keys))
    assert all(split_of[name] == split_of[name.removeprefix("copy_")] for name in split_of)
    train(tmp_path / "run", *keys, "trainer.max_epochs=0")
    clip = tmp_path / "clips" / rows[0]["path"]
    soundfile.write(clip, soundfile.read(clip)[0][::-1], 8000)
    assert "a clip holds other sound" in refuse(*keys, "trainer.max_epochs=0", f"hydra.run.dir={tmp_path / 'run'}")


# A sorted stream


@pytest.fixture
def sorted_texts(streamed, monkeypatch):
    monkeypatch.setattr(shuffled, "PART_BYTES", 1000)
    return [f"{topic} row {row}" for topic in ("art", "law", "sea") for row in range(500)]


@pytest.mark.parametrize("name", ["sorted.txt", "sorted.jsonl.gz", "sorted.csv"])
def test_a_sorted_stream_is_sampled_and_shuffled_as_a_whole(tmp_path, sorted_texts, name):
    path = tmp_path / name
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in sorted_texts).encode()))
    else:
        write(path, [{"text": text, "n": 1} for text in sorted_texts]) if "csv" in name else stream_support.write(
            path, sorted_texts
        )
    keys = ["data=text", f"data.path={path}", "data.val_size=0.3", "data.test_size=0.3"]
    corpus, unshuffled = opened(*keys), opened(*keys, "data.shuffle_gb=0")
    windows = stream_support.run(corpus)
    for rows in (corpus.train, corpus.val, corpus.test, windows[0].rows, windows[3].rows):
        assert {text[:3] for text in rows["text"].to_pylist()} == {"art", "law", "sea"}
    assert {text[:3] for text in unshuffled.test["text"].to_pylist()} == {"art"}
    held_out = corpus.val["text"].to_pylist() + corpus.test["text"].to_pylist()
    assert sorted(stream_support.texts(windows) + held_out) == sorted(sorted_texts)
    assert all(sorted_texts[int(row["_id"].rpartition(":")[2]) - 1] == row["text"] for row in corpus.test.to_pylist())


def test_a_stream_that_cannot_be_shuffled_says_so(tmp_path, sorted_texts, capsys):
    opened("data=text", f"data.path={stream_support.write(tmp_path / 'a.txt', sorted_texts)}", "data.shuffle_gb=1e-9")
    assert "over data.shuffle_gb, so they are sampled from the files' starts" in capsys.readouterr().err


def test_a_streams_rows_past_its_sample_count_as_seen(tmp_path, sorted_texts):
    path = stream_support.write(tmp_path / "a.txt", sorted_texts)
    run = train(tmp_path / "run", "data=text", f"data.path={path}", "model=gru", "data.epoch_rows=20", *QUICK)
    held_out = stored_ids(run.path, "val", "test")
    assert evaluate(run.path, shutil.copy(path, tmp_path / "moved.txt"))["data/test_rows"] == len(held_out)
    later = opened("data=text", f"data.path={path}", "data.split_seed=1", "data.shuffle_gb=2", f"init_from={run.path}")
    assert ids(later, "val", "test") == held_out


# A stream's rows in another file


@pytest.fixture
def in_order(tmp_path, streamed):
    """A stream that trains on 200 rows an epoch, in the file's order, and a copy of it that is another file."""
    texts = stream_support.lines("a", 700)
    keys = [f"data.path={stream_support.write(tmp_path / 'a.txt', texts)}", "data.shuffle_gb=0", "data.epoch_rows=200"]
    copy = write(tmp_path / "copy.csv", [{"text": text.upper(), "n": 1} for text in texts])
    return ["data=text", *keys, "model=gru", "tokenizer=word", "samples.count=0", *QUICK], copy


def test_a_streams_record_has_the_trained_rows_after_a_kill_a_fork_and_init_from(in_order, tmp_path, monkeypatch):
    (keys, copy), calls = in_order, itertools.count()

    def killed_in_the_second_epoch(folder, hashes):
        add_streamed(folder, hashes.view(np.uint8)[:13] if (is_killed := next(calls) == 2) else hashes)
        require(not is_killed, "killed")

    monkeypatch.setattr(callback, "add_streamed", killed_in_the_second_epoch)
    keys += ["trainer.max_epochs=2", "checkpoint.keep=2"]
    assert "killed" in refuse(*keys, f"hydra.run.dir={tmp_path / 'run'}")
    succeed("resume", tmp_path / "run")
    assert evaluate(tmp_path / "run", copy)["data/seen_rows"] == 400
    succeed("fork", tmp_path / "run", "trainer.max_epochs=3", f"hydra.run.dir={tmp_path / 'fork'}")
    child = train(tmp_path / "child", *keys[:4], *QUIET, "trainer.max_epochs=0", f"init_from={tmp_path / 'fork'}")
    shutil.rmtree(tmp_path / "fork")
    assert evaluate(child.path, copy)["data/seen_rows"] == 600


def test_a_stream_that_stored_no_record_has_its_files_read_as_far_as_it_came(in_order, tmp_path, monkeypatch):
    keys, copy = in_order
    run = train(tmp_path / "run", *keys, "checkpoint.keep=2")
    shutil.rmtree(run.record_dir)
    monkeypatch.setattr(lineage, "LARGEST_SCALE", 1)
    succeed("fork", run.path, "trainer.max_epochs=2", f"hydra.run.dir={tmp_path / 'fork'}")
    for folder in (run.path, tmp_path / "fork"):
        assert 200 + 170 <= evaluate(folder, copy)["data/seen_rows"] < 600


@pytest.mark.slow
def test_several_ranks_keep_one_record_of_a_stream(tmp_path):
    texts = [f"row {row} {'word ' * 2000}" for row in range(4000)]  # more than a survey holds
    path, copy = stream_support.write(tmp_path / "a.txt", texts), stream_support.write(tmp_path / "b.txt", texts[-20:])
    keys = ["data=text", f"data.path={path}", "data.eval_rows=2", "model=gru", "tokenizer=word", "samples.count=0"]
    succeed_as_ranks(2, *keys, *QUICK, "trainer.devices=2", "trainer.max_steps=1", f"hydra.run.dir={tmp_path / 'run'}")
    streamed = np.fromfile(tmp_path / "run/rows/seen/own.streamed", np.uint64)
    assert len(streamed) == len(set(streamed)) > 100 and evaluate(tmp_path / "run", copy)["data/seen_rows"]


# data.split_column


def with_splits(path, names, column="set"):
    return write(path, [row | {column: names[n % len(names)]} for n, row in enumerate(coin_flips(100))])


def test_a_column_of_split_names_gives_the_splits(tmp_path, capsys):
    path = with_splits(tmp_path / "a.csv", ["train", "Test", "train", " dev", "train"])
    expected = {str(n): ["train", "test", "train", "val", "train"][n % 5] for n in range(100)}
    assert splits(opened(*table(path))) == expected and "'set' holds only split names" in capsys.readouterr().err
    assert splits(opened(*table(path), "data.split_column=set")) == expected
    assert len(opened(*table(path), "data.split_column=null").train) == 80
    mixed = opened("data=mix", f"+data.sources.a.path={path}", *table(path)[2:])
    assert splits(mixed) == {f"a/{name}": split for name, split in expected.items()}
    with pytest.raises(UsageError, match="data.test_size cannot apply: the data has that split"):
        opened(*table(path), "data.test_size=0.2")


def test_a_column_that_does_not_divide_the_rows_is_not_taken_or_is_refused(tmp_path, capsys):
    for names in (["train"], ["train", "test"] * 15 + ["bus"]):
        path = with_splits(tmp_path / "a.csv", names)
        assert len(opened(*table(path)).train) == 80
    assert "names the split of only some rows" in capsys.readouterr().err
    with pytest.raises(UsageError, match="line 32: 'set' names no split"):
        opened(*table(path), "data.split_column=set")
    rows = read_csv(with_splits(tmp_path / "b.csv", ["train", "test"]))
    two = write(
        tmp_path / "two.csv", [row | {"other": after["set"]} for row, after in zip(rows, rows[1:], strict=False)]
    )
    with pytest.raises(UsageError, match="other, set each name a split"):
        opened(*table(two))


def test_conversations_sentences_and_clips_take_a_split_column_too(tmp_path):
    names = ["train", "train", "test"] * 10
    words = [{"tokens": ["a", f"w{n}"], "tags": ["O", "B-X"], "split": name} for n, name in enumerate(names)]
    chats = [{"prompt": f"q{n}", "completion": "a", "split": name} for n, name in enumerate(names)]
    for option, rows in (("tagging", words), ("chat", chats)):
        path = stream_support.write(tmp_path / f"{option}.jsonl", map(json.dumps, rows))
        assert ids(opened(f"data={option}", f"data.path={path}"), "test") == {str(n) for n in range(2, 30, 3)}
    clips = [row | {"split": name} for row, name in zip(write_clips(tmp_path, 30), names, strict=True)]
    assert ids(opened(*audio(write_table(tmp_path / "a.tsv", clips))), "test") == {row["path"] for row in clips[2::3]}


# data.exclude


def issues(path, lines):
    return write(path, [{"id": name, "split": split, "issue": "label", "text": "a, b"} for name, split in lines])


@pytest.mark.parametrize("mixed", [False, True])
def test_listed_rows_leave_training_and_no_other_row_moves(flips, tmp_path, mixed):
    keys = ["data=mix", f"+data.sources.a.path={flips}", *table(flips)[2:]] if mixed else table(flips)
    whole = opened(*keys)
    before = splits(whole)
    listed = sorted(before.items())[::4]
    corpus = opened(*keys, f"data.exclude={issues(tmp_path / 'issues.csv', listed)}")
    gone = {name for name, split in listed if split == "train"}
    assert splits(corpus) == {name: split for name, split in before.items() if name not in gone}
    assert corpus.dropped == {"excluded": len(gone)} and len(gone) < len(listed) and corpus.digest == whole.digest
    with pytest.raises(UsageError, match="lists ids that the data does not have: b/7"):
        opened(*keys, f"data.exclude={issues(tmp_path / 'issues.csv', [('b/7', 'train')])}")


def test_a_line_about_a_test_files_row_spares_the_training_row_of_that_number(tmp_path):
    write(tmp_path / "data/train.csv", coin_flips(40))
    write(tmp_path / "data/test.csv", coin_flips(10, seed=1))
    listed = issues(tmp_path / "issues.csv", [(3, "test"), (4, "train"), (5, "train"), (5, "test")])
    corpus = opened(*table(tmp_path / "data"), "data.val_size=0", f"data.exclude={listed}")
    assert ids(corpus, "train") == {str(n) for n in range(40)} - {"4", "5"} and len(corpus.test) == 10


def test_the_list_reads_however_it_was_saved_and_counts_for_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"id": f"-r{n}"} | row for n, row in enumerate(coin_flips(40))]
    keys = [*table(write(tmp_path / "a.csv", rows)), "data.val_size=0", "data.test_size=0", "data.exclude=list.csv"]
    (tmp_path / "list.csv").write_text("id,split\n")
    assert len(opened(*keys).train) == 40
    (tmp_path / "list.csv").write_bytes("id;score\r\n'-r1;0,5\r\n-r2;0,4\r\n".encode("utf-16"))
    run = train(tmp_path / "run", *keys, *QUICK)
    assert stored_ids(run.path, "train") == {f"'-r{n}" for n in range(40) if n not in (1, 2)}
    (tmp_path / "list.csv").write_text("id\n-r1\n-r3\n")
    assert "data.exclude lists other rows" in refuse(*keys, *QUICK, f"hydra.run.dir={run.path}")
    assert evaluate(run.path, "a.csv")["data/test_rows"] == 2
