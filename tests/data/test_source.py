"""The one source: a table, a mixture of one table and a stream give the same rows, and any input has any target."""

import json
import re

import pytest
from chat_support import conversations, turns, write_chats, write_lines
from speech_support import write_clips, write_table
from stream_support import lines, run, write
from support import inspect, refuse

from runner.config.build import build_source
from runner.config.compose import compose
from runner.runs import migrate


def opened(*overrides):
    return build_source(compose(list(overrides)).config).open()


def rows(corpus):
    """Return the cells of each split, and of an epoch, without the ids, which name the source in a mixture."""
    tables = {"train": [window.rows for window in run(corpus)], "val": [corpus.val], "test": [corpus.test]}
    return {
        split: sorted(json.dumps(row) for table in own for row in table.select(corpus.columns.used).to_pylist())
        for split, own in tables.items()
    }


def write_posts(path, numbers):
    """Some texts come twice, and some have white space around them."""
    texts = [f"{' ' * (n % 3)}post {n}{' ' * (n % 2)}" for n in numbers for _ in range(1 + (n % 10 == 0))]
    write_lines(path, [{"text": text, "label": "abc"[n % 3], "shop": n % 2} for n, text in enumerate(texts)])


@pytest.fixture(params=["one file", "with a test file"])
def posts(request, tmp_path):
    (tmp_path / "posts").mkdir()
    write_posts(tmp_path / "posts/train.jsonl", range(200))
    if request.param == "with a test file":
        write_posts(tmp_path / "posts/test.jsonl", range(190, 220))  # it shares ten posts with training
    return tmp_path / "posts"


@pytest.mark.parametrize("keys", [[], ["data.split_seed=3", "data.val_size=0.3"], ["data.limit=90"]], ids=str)
def test_a_table_a_mixture_of_one_and_a_stream_give_the_same_rows(posts, keys):
    keys = [*keys, "data.text=text", "data.task=language_model"]
    table = opened("data=table", f"data.path={posts}", *keys)
    assert all(rows(table).values())
    for other in (
        opened("data=mix", f"+data.sources.a.path={posts}", *keys),
        opened("data=text", f"data.path={posts}", *keys),
    ):
        assert (rows(other), other.dropped) == (rows(table), table.dropped)


@pytest.mark.parametrize("inputs", ["data.text=text", "data.categorical=shop"])
def test_a_mixture_of_one_labelled_table_is_that_table(posts, inputs):
    keys = [inputs, "data.target=label"]
    table, mixed = (
        opened("data=table", f"data.path={posts}", *keys),
        opened("data=mix", f"+data.sources.a.path={posts}", *keys),
    )
    assert (rows(mixed), mixed.labels, mixed.dropped) == (rows(table), table.labels, table.dropped)


def test_a_stream_of_conversations_has_the_rows_of_their_table(tmp_path):
    greeted = [turns("Hi", "Hello", f"q{n}", "a") for n in range(80)]
    threads = [turns(f"q{n}", f"a{branch}", "more", "end") for branch in range(3) for n in range(20)]
    path = write_chats(tmp_path / "chats.jsonl", [*conversations(60), *greeted, *threads, turns("no answer")])
    table, stream = (opened("data=chat", f"data.path={path}", f"data.stream={way}") for way in ("false", "true"))
    assert (rows(stream), stream.dropped) == (rows(table), {"no_answer": 1})


@pytest.mark.parametrize("data", ["table", "mix", "text"])
def test_copies_of_the_test_file_can_be_left_out(data, tmp_path):
    write_posts(tmp_path / "train.jsonl", range(1, 10))
    write_posts(tmp_path / "test.jsonl", range(7, 10))
    path = f"+data.sources.a.path={tmp_path}" if data == "mix" else f"data.path={tmp_path}"
    keys = [f"data={data}", path, "data.text=text", "data.task=language_model", "data.val_size=0"]
    kept, dropped = opened(*keys), opened(*keys, "data.drop_copies=true")
    assert (len(kept.train), len(dropped.train), dropped.dropped) == (9, 6, {"copy_of_held_out": 3})


# The digests are those that release 2 gives for these files.
@pytest.mark.parametrize(
    ("target", "keys", "digests"),
    [
        ("streams.text.Text", ["data=text"], [170, "dc0928f43de7a496", "3c8733b7d69d6c1b", "406e03e6a464d161"]),
        (
            "answers.chat.Chat",
            ["data=chat", "data.stream=true"],
            [171, "07ddd6f9fe5c2bbd", "8b0f3d272a81f402", "1cfc894b262ccaaf"],
        ),
        (
            "streams.tables.TableMix",
            ["data=mix", "data.text=text", "data.target=label"],
            [171, "57192d299e3c04dd", "3c009da581d0f361", "5605fe0b469c473b"],
        ),
    ],
)
def test_a_stream_or_mixture_of_release_2_keeps_its_rows(tmp_path, target, keys, digests):
    for name, numbers in ("train", range(200)), ("test", range(190, 220)):
        posts = [{"text": f" post {n}", "label": n % 2, "prompt": f"q{n}", "completion": "a"} for n in numbers]
        write_lines(tmp_path / f"{name}.jsonl", posts)
    config = compose([*keys, f"{'+data.sources.a' if 'data=mix' in keys else 'data'}.path={tmp_path}"]).config
    data = {key: value for key, value in config["data"].items() if key not in ("split_by", "drop_copies")}
    stored = config | {"format": 2, "data": data | {"_target_": f"runner.data.{target}"}}
    facts = build_source(migrate.config(stored)).open().facts()
    assert [facts[f"data/{key}"] for key in ("train_rows", "digest", "val_digest", "test_digest")] == digests


@pytest.mark.usefixtures("streamed")
@pytest.mark.parametrize("hashed", [True, False])
def test_an_edit_past_the_survey_changes_the_digest_unless_files_are_not_hashed(tmp_path, hashed):
    paths = [write(tmp_path / last / "a.txt", [*lines("a", 900), last]) for last in ("this", "that")]
    keys = ["data=text", f"data.hash_files={hashed}", "data.shuffle_gb=0"]
    first, second = (opened(*keys, f"data.path={path}") for path in paths)
    assert (first.digest != second.digest) == hashed


def test_clips_go_with_classes_and_can_be_mixed(tmp_path):
    clips = write_clips(tmp_path, 30)
    path = write_table(tmp_path / "clips.tsv", clips)
    written = path.read_text().splitlines()
    path.write_text("".join(f"{line}\t{'?!.'[n % 3] if n else 'label'}\n" for n, line in enumerate(written)))
    alone = opened("data=audio", f"data.path={path}", "data.task=multiclass")
    assert (alone.labels, alone.columns.target, alone.dropped) == (("!", ".", "?"), ("label",), {})
    mixed = opened("data=audio", f"+data.sources.a.path={path}", "data.task=multiclass")
    assert rows(mixed) == rows(alone) and mixed.facts()["data/train_hours"] == alone.facts()["data/train_hours"]
    assert inspect("data=audio", f"data.path={path}", "data.task=multiclass")["epoch/items"] == len(alone.train)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data=chat", "data.numeric=a"], "data.numeric is not a key"),
        (["data=text", "+data.group=a"], "data.group cannot apply to a stream"),
        (["data=table", "+data.weight=2"], "data.weight applies to streams and mixtures"),
        (["data=mix", "+data.sources.a.unit=line"], "Source a.*data.unit cannot apply to data=mix"),
    ],
)
def test_a_key_that_the_parser_does_not_take_is_refused(keys, message):
    assert re.search(message, refuse("inspect", *keys))
