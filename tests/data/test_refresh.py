import json
import re
from collections import Counter

import numpy as np
import own_code
import pytest
from forks import forked
from support import TINY, inspect, prepare, read_csv, refuse, run, slow_but, succeed, table, train, write_reviews

from runner.data.epoch import Position, Slot, steps_from
from runner.data.transforms.apply import TransformError

TEXT = "runner.data.transforms.text"


def items_of(prepared, epoch):
    """The texts of an epoch, in training order."""
    pipeline = prepared.pipeline
    pipeline.epochs, start = epoch + 1, pipeline.start_of(epoch)
    return [
        text
        for step in steps_from(start, pipeline.windows(start))
        for plan in step.batches
        for text in step.window.table["review"].take(step.window.items.rows[plan.items]).to_pylist()
    ]


def transformed(reviews, transform, *more):
    with prepare(*table(reviews), "refresh.workers=0", f"refresh.transforms=[{transform}]", *more) as prepared:
        return prepared.corpus.train.to_pylist(), prepared.pipeline.window(0, 0, None).table.to_pylist()


def noted(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def note_rows(path):
    return f"refresh.batch_transforms=[{{_target_:own_batch_code.note_rows,path:'{path}'}}]"


@pytest.mark.parametrize("window_rows", [1000, 30])
def test_items_stay_between_refreshes_while_their_order_changes(reviews, window_rows):
    settings = ["refresh=augment", "refresh.every_n_epochs=2", "refresh.workers=0", f"data.window_rows={window_rows}"]
    with prepare(*table(reviews), *settings) as prepared:
        epochs = [items_of(prepared, epoch) for epoch in range(4)]
    assert sorted(epochs[0]) == sorted(epochs[1]) != sorted(epochs[2]) == sorted(epochs[3])
    assert epochs[0] != epochs[1]


def test_any_number_of_workers_gives_the_same_items(tmp_path):
    reviews, seen = write_reviews(tmp_path / "many.csv", rows=1500), []
    for workers in (0, 1, 3):
        with prepare(*table(reviews), "refresh=augment", f"refresh.workers={workers}") as prepared:
            seen.append(items_of(prepared, 1))
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize(("accumulate", "window_rows"), slow_but([(1, 1000), (3, 1000), (2, 40)], (3, 1000), (2, 40)))
def test_progress_agrees_with_an_independent_count(reviews, tmp_path, accumulate, window_rows):
    folder = train(
        tmp_path / "run", *table(reviews), *TINY, "refresh.transforms=[own_code.fan_out]", "refresh.every_n_epochs=1",
        "refresh.workers=0", note_rows(tmp_path / "rows"), "padding.batch_size=8", "trainer.max_epochs=2",
        "trainer.log_every_n_steps=1", f"trainer.accumulate_grad_batches={accumulate}",
        f"data.window_rows={window_rows}",
    )  # fmt: skip
    rows_by_step = Counter()
    for batch in noted(tmp_path / "rows"):
        rows_by_step[batch["epoch"], batch["step"]] += sum(1 / own_code.fan_out_of(each) for each in batch["ids"])
    rows_with_items = sum(rows_by_step.values()) / 2
    assert rows_with_items < folder.results()["data/train_rows"]
    counted = np.cumsum(list(rows_by_step.values())) / rows_with_items
    points = folder.metrics()
    logged = [point["progress/epoch"] for point in points]
    # With several windows, rows that gave no item are spread over their own window and not over the epoch.
    assert logged == pytest.approx(counted, abs=1e-9 if window_rows == 1000 else 0.06)
    assert logged == sorted(logged)
    assert [point["progress/epoch"] for point in points if "val/loss" in point] == [1.0, 2.0]
    assert [point["progress/epoch_step"] for point in points] == [step for _, step in rows_by_step]


def test_windows_without_items_still_end_the_epoch_on_a_whole_number(reviews):
    with prepare(*table(reviews)) as prepared:
        kept = prepared.corpus.train["_id"][0].as_py()
    settings = [f"refresh.transforms=[{{_target_:own_code.only_ids,ids:[{kept}]}}]", "refresh.workers=0"]
    with prepare(*table(reviews), *settings, "data.window_rows=10", "trainer.max_epochs=5") as prepared:
        steps = list(steps_from(Position(), prepared.pipeline.windows(Position())))
    assert [(step.progress, step.ends_epoch) for step in steps] == [(epoch + 1.0, True) for epoch in range(5)]


def test_epoch_rows_walks_through_the_table(reviews):
    with prepare(*table(reviews), "data.epoch_rows=32") as prepared:
        seen = [text for epoch in range(3) for text in items_of(prepared, epoch)]
        assert sorted(seen) == sorted(prepared.corpus.train["review"].to_pylist())


def test_inspect_shows_what_training_saw_and_stages_take_effect(reviews, tmp_path):
    settings = [
        *table(reviews), *TINY, "refresh=augment", "refresh.workers=0", "trainer.max_epochs=3", "padding=fixed",
        "padding.max_length=40", "refresh.stages=[{epoch:1,padding:bucketed},{epoch:-1,transforms:[]}]",
    ]  # fmt: skip
    folder = train(tmp_path / "run", *settings, note_rows(tmp_path / "rows"))
    batches, originals = noted(tmp_path / "rows"), {row["review"] for row in read_csv(reviews)}
    for epoch in range(3):
        texts = [text for batch in batches if batch["epoch"] == epoch for text in batch["texts"]]
        assert inspect(*settings, "--epoch", epoch, "--rows", 1000)["items"] == texts
        assert (set(texts) <= originals) == (epoch == 2)
        assert ({batch["width"] for batch in batches if batch["epoch"] == epoch} == {40}) == (epoch == 0)
    refreshes = [point for point in folder.metrics() if "refresh/digest" in point]
    assert len({point["refresh/digest"] for point in refreshes}) == 3
    assert all(
        point["refresh/items"] == 96 and point["refresh/tokens"] and point["refresh/examples"] for point in refreshes
    )


def test_validation_is_redrawn_only_when_asked(reviews, tmp_path):
    settings = [*table(reviews), *TINY, "refresh=augment", "refresh.workers=0", "trainer.max_epochs=2", "optim.lr=0"]

    def losses(name, *more):
        outcome = succeed(*settings, *more, f"hydra.run.dir={tmp_path / name}")
        points = (tmp_path / name / "metrics.jsonl").read_text()
        return len(set(re.findall(r'"val/loss": ([\d.]+)', points))), "scores move" in outcome.err

    assert losses("plain") == (1, False)
    assert losses("redrawn", "refresh.splits=[train,val]") == (2, True)


@pytest.mark.slow
def test_memory_files_and_processes_stay_flat_over_50_refreshes(tmp_path):
    outcome = forked(
        *table(write_reviews(tmp_path / "many.csv", rows=2000)), *TINY, "refresh=augment", "refresh.workers=2",
        f"refresh.batch_transforms=[{{_target_:own_batch_code.note_resources,path:'{tmp_path / 'used'}'}}]",
        "trainer.max_epochs=50", "padding.batch_size=400", "padding.max_length=4", f"hydra.run.dir={tmp_path / 'run'}",
    )  # fmt: skip
    assert outcome.code == 0, outcome.err
    megabytes, files, children, windows = np.array(noted(tmp_path / "used"))[9:].T
    assert np.median(megabytes[-10:]) < 1.03 * np.median(megabytes[:10])
    assert files[-10:].min() <= files[:10].max() and len(set(children)) == 1
    assert 1 <= windows.max() <= 5


def test_dropout_and_swap_keep_to_their_rates(reviews):
    rows, items = transformed(reviews, f"{{_target_:{TEXT}.token_dropout,p:0.3}}")
    kept = sum(len(item["review"].split()) for item in items) / sum(len(row["review"].split()) for row in rows)
    assert kept == pytest.approx(0.7, abs=0.04)
    rows, items = transformed(reviews, f"{{_target_:{TEXT}.token_swap,p:0.3}}")
    assert [sorted(each["review"].split()) for each in items] == [sorted(each["review"].split()) for each in rows]
    assert sum(row["review"] != item["review"] for row, item in zip(rows, items, strict=True)) > 70


def test_crop_chunks_and_filter(reviews):
    rows, items = transformed(reviews, f"{{_target_:{TEXT}.random_crop,length:5}}")
    for row, item in zip(rows, items, strict=True):
        assert item["review"] in row["review"] and len(item["review"].split()) == min(5, len(row["review"].split()))
    assert not all(row["review"].startswith(item["review"]) for row, item in zip(rows, items, strict=True))
    rows, items = transformed(reviews, f"{{_target_:{TEXT}.chunks,length:5}}")
    assert max(len(item["review"].split()) for item in items) == 5
    for row in rows:
        own = [item for item in items if item["_id"] == row["_id"]]
        assert " ".join(item["review"] for item in own) == row["review"] and {item["mood"] for item in own} == {
            row["mood"]
        }
    rows, items = transformed(reviews, f"{{_target_:{TEXT}.filter_length,shortest:5,longest:9}}")
    assert [item["_id"] for item in items] == [row["_id"] for row in rows if 5 <= len(row["review"].split()) <= 9]


def test_the_resample_preset_evens_the_classes(tmp_path):
    path = tmp_path / "skewed.csv"
    path.write_text("review,mood\n" + "".join(f"text {n},{'sad' if n % 10 else 'happy'}\n" for n in range(200)))
    assert inspect(*table(path))["label_counts"] == {"happy": 16, "sad": 144}
    assert inspect(*table(path), "refresh=resample", "refresh.workers=0")["label_counts"] == {"happy": 80, "sad": 80}


def test_the_curriculum_preset_starts_with_short_texts(reviews):
    first, second = (
        inspect(*table(reviews), "refresh=curriculum", "refresh.workers=0", "--epoch", n, "--rows", 99)["items"]
        for n in (0, 1)
    )
    assert sorted(first) == sorted(text for text in second if len(text) <= np.median(list(map(len, second))))


def test_a_transform_may_take_a_window_as_pandas_or_arrow(reviews):
    rows, items = transformed(reviews, "own_code.double_frame")
    assert [item["review"] for item in items] == [row["review"] for row in rows] + [
        row["review"].upper() for row in rows
    ]
    rows, items = transformed(reviews, "own_code.happy_only")
    assert [item["_id"] for item in items] == [row["_id"] for row in rows if row["mood"] == "happy"]


def test_editing_a_transform_never_serves_stale_data(reviews, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for word in ("before", "after"):
        monkeypatch.setattr(own_code, "shout", lambda row, rng, word=word: f"{word} {word}")
        settings = ["tokenizer=word", "refresh.workers=0", "refresh.transforms=[own_code.shout]"]
        with prepare(*table(reviews), *settings) as prepared:
            window = prepared.pipeline.window(0, 0, None)
            assert prepared.encoding.tokenizer.decode(window.items.sequences["review"].values[:2]) == f"{word} {word}"


def test_batch_transforms_run_always_by_chance_or_in_rotation(reviews):
    def fills(spec):
        with prepare(
            *table(reviews), "padding.batch_size=1", "trainer.max_epochs=1", f"refresh.batch_transforms=[{spec}]"
        ) as prepared:
            pipeline = prepared.pipeline
            batches = [
                pipeline.transform_batch(pipeline.pad(Slot(step, 0)).tensors())
                for step in steps_from(Position(), pipeline.windows(Position()))
            ]
        return [int(batch.fields["review"].values.max()) for batch in batches]

    assert fills("{_target_:own_code.fill,token:0}") == [0] * 96
    assert 12 <= fills("{_target_:own_code.fill,token:0,probability:0.25}").count(0) <= 36
    assert fills("{rotate:[{_target_:own_code.fill,token:0},{_target_:own_code.fill,token:1}]}") == [0, 1] * 48


@pytest.mark.parametrize(("name", "setting"), [("mask_tokens", "p"), ("mask_span", "share")])
def test_masking_hides_real_tokens_only(reviews, name, setting):
    spec = f"refresh.batch_transforms=[{{_target_:runner.data.transforms.batches.{name},{setting}:0.5}}]"
    with prepare(*table(reviews), "padding=longest", "padding.side=left", "tokenizer.min_count=1", spec) as prepared:
        pipeline = prepared.pipeline
        batch = pipeline.pad(Slot(next(steps_from(Position(), pipeline.windows(Position()))), 0)).tensors()
        field = pipeline.transform_batch(batch).fields["review"]
    assert (field.values[~field.mask] == 0).all()
    assert float((field.values[field.mask] == 1).float().mean()) == pytest.approx(0.5, abs=0.08)


def test_a_workers_error_comes_with_its_row_and_its_traceback(reviews, tmp_path):
    with prepare(*table(reviews)) as prepared:
        row = prepared.corpus.train.to_pylist()[5]
    with pytest.raises(TransformError, match=f"id {row['_id']} \\('{row['review'][:10]}") as raised:
        run(
            *table(reviews),
            f"refresh.transforms=[{{_target_:own_code.fail_on,row_id:{row['_id']}}}]",
            f"hydra.run.dir={tmp_path}",
        )
    assert "own_code.py" in str(raised.value.__cause__) and "ZeroDivisionError" in str(raised.value.__cause__)


def test_a_dead_worker_ends_the_run(reviews, tmp_path):
    outcome = run(
        *table(reviews), "refresh.transforms=[own_code.die]", "refresh.workers=1", f"hydra.run.dir={tmp_path}"
    )
    assert outcome.code == 1 and "worker process died" in outcome.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("refresh.transforms=[{_target_:own_code.give,value:7}]", "gave a int for the row"),
        ("refresh.transforms=[{_target_:own_code.give,value:{reveiw:x}}]", "Did you mean 'review'"),
        ("refresh.transforms=[{_target_:own_code.give,value:{mood:angry}}]", "labels never change"),
        ("refresh.transforms=[{_target_:own_code.give,value:null}]", "no items in epoch 0"),
        ("refresh.transforms=[own_code.forget_row]", "dropped the column '_row'"),
        ("refresh.transforms=[{_target_:own_code.shout,tims:2}]", "refresh.transforms.0.times"),
        ("refresh.transforms=[own_code.shuot]", "Did you mean 'shout'"),
        ("refresh.stages=[{epoch:9,transforms:[]}]", "epochs 0 to 2"),
        ("refresh.stages=[{epoch:2},{epoch:1}]", "order of epochs"),
        ("refresh.stages=[{epoch:2,padding:{sied:left}}]", "refresh.stages.0.padding.side"),
        ("refresh.stages=[{epoch:2,padding:packed}]", "Packing is for language models"),
        ("refresh.stages=[{epoch:2,data:{limit:5}}]", "cannot change data.limit"),
        ("refresh.stages=[{epoch:2,optim:{lr:1}}]", "refresh.stages.0.optim is not a key"),
        ("refresh.stages=[{epoch:2,transforms:[{_target_:own_code.give,value:7}]}]", "gave a int"),
        ("refresh.stages=[{epoch:2,transforms:[{_target_:own_code.give,value:{mood:angry}}]}]", "labels never change"),
        ("refresh.every_n_epochs=2", "no refresh.transforms"),
        ("refresh.splits=[test]", "refresh.splits"),
    ],
)
def test_mistakes_are_refused_before_any_step(reviews, tmp_path, setting, message):
    assert message in refuse(
        *table(reviews), *TINY, "refresh.workers=0", "trainer.max_epochs=3", setting, f"hydra.run.dir={tmp_path}"
    )
    assert not (tmp_path / "metrics.jsonl").exists() or not (tmp_path / "metrics.jsonl").read_text()
