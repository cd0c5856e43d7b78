"""Which files are read, and as which split: one rule for tables, corpora and speech."""

import json
import os
import re
import shlex
import zipfile

import fsspec
import numpy as np
import pytest
import soundfile
from source_support import run_context

from runner.data.cache import Cache
from runner.data.corpus import ID
from runner.data.files import DataFile
from runner.data.files.locate.paths import choose_files, find_tables, find_texts
from runner.data.files.locate.split_names import sort_into_splits
from runner.data.parsers.clips import Audio
from runner.data.parsers.table import Table, TableMix
from runner.data.parsers.text import Text
from runner.data.source import Member
from runner.errors import UsageError


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")


@pytest.fixture
def source(tmp_path):
    def source(kind, **keys):
        usual = {Table: {"text": "text", "target": "label"}, Text: {"name": "text"}, Audio: {"task": "ctc"}}.get(
            kind, {}
        )
        return kind(context=run_context(Cache(tmp_path / "cache")), **usual | keys).open()

    return source


def rows(name, count=20):
    return "text,label\n" + "".join(f"{name} {number},{number % 2}\n" for number in range(count))


def write(files):
    for name, content in files.items():
        with fsspec.open(name if "://" in name else os.path.abspath(name), "w", auto_mkdir=True) as file:
            file.write(content)


def write_tables(*names):
    write({name: rows(name) for name in names})


def write_clip(path, seconds=0.3):
    write({path: ""})
    soundfile.write(path, np.sin(np.arange(int(8000 * seconds))) / 2, 8000)


def origins(table):
    """Each row's text starts with the name of its file."""
    return {text.split()[0] for text in table["text"].to_pylist()}


def offered(error):
    """The settings that a refusal offers, as they are when pasted."""
    example = re.split(r"as in:? ", str(error.value))[1].partition(", or ")[0].splitlines()[0]
    return dict(setting.removeprefix("data.").split("=", 1) for setting in shlex.split(example))


def shown(splits):
    return " | ".join(" ".join(file.name for file in splits.get(split, [])) for split in range(3)).strip(" |")


def sorted_names(names, texts, by_glob=False):
    files = [DataFile(f"/data/{name}", name) for name in sorted(names.replace("|", " ").split())]
    return shown(sort_into_splits(files, "data", by_glob=by_glob, texts=texts))


@pytest.mark.parametrize("texts", [False, True])
@pytest.mark.parametrize(
    ("splits", "others"),
    [
        ("a_train.tsv | a_dev.tsv | a_test.tsv", "a_scores.tsv"),
        ("trainset.csv.gz | devset.csv.gz | testset_w_refs.csv.gz", ""),
        ("train.csv |  | test.csv", "sample_submission.csv train_extra.csv test_small.csv train_small.csv"),
        ("Train.csv |  | Test_with_answers.csv", ""),
        ("ShopTrain.csv |  | ShopTest.csv", ""),
        ("train-00000-of-00002-0a1b2c3d4e.parquet train-00001-of-00002-ffeeddccbb.parquet | validation-0.parquet", ""),
        ("c.train.0.json.gz c.train.1.json.gz | c.validation.0.json.gz", ""),
        ("news.train | news.testa | news.testb", ""),
        ("set/train/0.csv set/train/1.csv |  | set/test/0.csv", ""),
        ("train/test.txt train/z.txt |  | test/the-night-train.txt test/train.txt", ""),
        ("train_data/train.txt |  | train_data/test.txt", ""),
        ("train-clean-100/a.txt train-clean-360/a.txt | dev-clean/a.txt | test-clean/a.txt", ""),
        ("train.csv.zip/train.csv |  | test.csv.zip/test.csv", ""),
        ("shop_train.csv", "sample_submission.csv"),
        ("2019/sales.csv 2020/sales.csv", ""),
        ("contest.csv latest.csv train_test.csv", ""),
    ],
)
def test_names_that_line_up_are_splits(splits, others, texts):
    assert sorted_names(f"{splits} {others}", texts) == splits


@pytest.mark.parametrize("texts", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        "x17train.conll new.dev.conll new.test.conll",
        "a_train.txt b_test.txt",
        "corpus.txt corpus_test.txt a.txt b.txt",
        "a_train.tsv a_test.tsv b_train.tsv b_test.tsv",
        "train_fold1.csv test_fold1.csv train_fold2.csv test_fold2.csv",
        "train.tsv dev_matched.tsv dev_mismatched.tsv",
        "train.csv old_test.csv",
        "small/train.txt small/test.txt large/train.txt large/test.txt",
        "train/train.txt train/test.txt notes.txt",
        "raw/shop.txt tokenized/shop.txt",
        "shop_v1.csv shop_v2.csv",
    ],
)
def test_what_is_unclear_is_refused(names, texts):
    with pytest.raises(UsageError, match="data.val_path and data.test_path"):
        sorted_names(names, texts)


@pytest.mark.parametrize("names", ["all.csv test.csv", "shop.csv shop.json", "one/shop.csv other/shop.csv"])
def test_a_table_is_not_pooled_with_what_may_repeat_it(names):
    with pytest.raises(UsageError, match="data.val_path and data.test_path"):
        sorted_names(names, texts=False)


def test_a_glob_pools_the_training_files_of_several_data_sets():
    for names in "en/train.csv fr/train.csv", "en_train.csv fr_train.csv", "en/shop.csv fr/shop.csv":
        assert sorted_names(names, texts=False, by_glob=True) == names


@pytest.mark.parametrize(
    "names",
    [
        "dev-diary.txt garden.txt how-to-test-soil.txt kitchen.txt the-night-train.txt winter.txt",
        "Alan_Turing.txt Enigma.txt Turing_test.txt",
        "boat.txt bus.txt car.txt train.txt",
    ],
)
def test_a_word_in_a_title_is_no_split(names):
    assert sorted_names(names, texts=True) == names


@pytest.mark.parametrize(
    ("folder", "splits"),
    [
        ("toxic", "train.csv |  | test.csv"),
        ("banking77", "train.csv |  | test.csv"),
        ("fsdd", "train.tsv |  | test.tsv"),
        ("snips", "train.conll | dev.conll | test.conll"),
        ("ud_wolof", "wo_wtb-ud-train.conllu | wo_wtb-ud-dev.conllu | wo_wtb-ud-test.conllu"),
        ("snli_cad", "train.tsv | dev.tsv | test.tsv"),
        ("g2p/hun", "hun_train.tsv | hun_dev.tsv | hun_test.tsv"),
        ("g2p/fre", "fre_train.tsv | fre_dev.tsv | fre_test.tsv"),
        ("e2e", "trainset.csv.gz | devset.csv.gz | testset_w_refs.csv.gz"),
        ("gsm8k", "train.jsonl.gz |  | test.jsonl"),
        ("listings", "listings.csv"),
        ("alpaca", "dolly_500.jsonl"),
    ],
)
def test_public_data_gets_its_official_splits(real_data, folder, splits):
    assert shown(choose_files(find_tables(str(real_data / folder), "data.path"), {}, "data")) == splits


def test_public_data_that_is_unclear_is_offered_settings_that_work(real_data, tmp_path):
    for folder, splits in (
        ("wnut17", "wnut17train.conll | emerging.dev.conll | emerging.test.annotated"),
        ("g2p", "fre_train.tsv | fre_dev.tsv | fre_test.tsv"),
    ):
        with pytest.raises(UsageError) as error:
            Table(context=run_context(), path=str(real_data / folder)).locate(tmp_path)
        assert shown(Table(context=run_context(), **offered(error)).locate(tmp_path)[1]) == splits


@pytest.mark.parametrize("kind", [Table, Text])
@pytest.mark.parametrize("path", [".", "*/0.csv", "**/*.csv", "*", "../all.zip", "../all.zip/set", "memory://set"])
def test_folders_are_splits_by_every_way_to_name_them(source, capsys, kind, path):
    names = "train/0.csv", "test/0.csv"
    write_tables(*names)
    write({f"memory://set/{name}": rows(name) for name in names})
    with zipfile.ZipFile("../all.zip", "w") as archive:
        for name in names:
            archive.write(name, f"set/{name}")
    corpus = source(kind, path=path)
    fsspec.filesystem("memory").rm("/set", recursive=True)
    assert (origins(corpus.train) | origins(corpus.val), origins(corpus.test)) == ({names[0]}, {names[1]})
    assert len(corpus.test) == 20
    assert re.search(r"train: \S*train/0.csv; test: \S*test/0.csv", capsys.readouterr().err)


@pytest.mark.parametrize("kind", [Table, Text])
def test_two_versions_in_a_zip_are_refused_with_how_to_pick_one(source, kind):
    with zipfile.ZipFile("both.zip", "w") as archive:
        for version in "raw", "tokenized":
            archive.writestr(f"set/{version}/shop_train.csv", rows(version))
    with pytest.raises(UsageError, match="raw/shop_train.csv.*tokenized/shop_train.csv") as error:
        source(kind, path="both.zip")
    assert origins(source(kind, **offered(error)).train) == {"raw"}


@pytest.mark.parametrize("kind", [Table, Text])
def test_files_that_are_named_as_held_out_are_never_trained_on(source, kind):
    write_tables("a.csv", "b.csv", "c.csv", "../far/away.csv")
    corpus = source(kind, path=".", val_path="../far", test_path="./b.csv")
    assert [origins(part) for part in (corpus.train, corpus.val, corpus.test)] == [
        {"a.csv", "c.csv"},
        {"../far/away.csv"},
        {"b.csv"},
    ]
    for keys, message in (
        ({"test_path": "a.csv"}, "Every file at data.path is held out"),
        ({"val_path": "b.csv", "test_path": "[bc].csv"}, "both name .*b.csv"),
        ({"test_path": "d.csv"}, "data.test_path: d.csv was not found"),
        ({"test_path": "b.csv", "test_size": 0.2}, "data.test_size cannot apply"),
        ({"test_path": "https://user:password@127.0.0.1/a.csv"}, "data.test_path holds a login"),
    ):
        with pytest.raises(UsageError, match=message):
            source(kind, path="a.csv", **keys)


def test_a_named_file_replaces_the_split_that_lies_at_the_path(source, capsys):
    write_tables("train.csv", "test.csv", "../other.csv")
    corpus = source(Table, path=".", test_path="../other.csv")
    assert (origins(corpus.train), origins(corpus.test)) == ({"train.csv"}, {"../other.csv"})
    assert re.search("not read.*test.csv", capsys.readouterr().err)


@pytest.mark.parametrize("keys", [{}, {"test_path": "test.csv"}, {"path": "train.csv", "test_path": "test*"}])
def test_test_labels_stay_with_their_test_file(source, keys):
    write({"train.csv": rows("train"), "test.csv": "id,text\na,x\nb,y\n", "test_labels.csv": "id,label\nb,0\na,1\n"})
    corpus = source(Table, **{"path": "."} | keys)
    assert corpus.test["text"].to_pylist() == ["x", "y"]
    assert [int(label) for label in corpus.test["label"].to_pylist()] == [1, 0]


def test_each_source_of_a_mixture_names_its_own_held_out_files(source):
    write_tables("a.csv", "b.csv", "held.csv")
    sources = {"a": Member(path="a.csv", test_path="held.csv"), "b": Member(path="b.csv", test_size=0)}
    corpus = source(TableMix, name="mix", text="text", target="label", sources=sources)
    assert origins(corpus.test) == {"held.csv"}


def test_a_folder_of_texts_leaves_out_what_is_not_its_data(tmp_path, capsys):
    clutter = ["a.txt~", "a.txt.bak", "a - Copy.txt", "~$a.txt", "cover.PNG", "get.sh", "SHA256SUMS", "a.txt.md5"]
    run = ["outputs/one/config.yaml", "outputs/one/results.json", "outputs/one/model/vocabulary.txt"]
    write(dict.fromkeys(["a.txt", "more/b.txt", "README.md", ".git/HEAD", *clutter, *run], "words\n"))
    (tmp_path / "data/more/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/more/up").symlink_to(tmp_path)
    assert [file.name for file in find_texts(".", "data.path").files] == ["a.txt", "more/b.txt"]
    said = capsys.readouterr().err
    assert [name for name in (*clutter, "outputs/one", "more/loop") if name not in said] == []
    assert [file.name for file in find_texts("**/*.txt", "data.path").files] == ["a.txt", "more/b.txt"]
    assert [file.name for file in find_texts("*.sh", "data.path").files] == ["get.sh"]


def test_links_are_followed_and_an_unpacked_download_is_read_once(tmp_path):
    write_tables("../store/a", "../store/more/0.csv", "train/0.csv")
    (tmp_path / "data/train/1.csv").symlink_to(tmp_path / "store/a")
    (tmp_path / "data/dev").symlink_to(tmp_path / "store/more")
    (tmp_path / "data/gone.csv").symlink_to(tmp_path / "nowhere")
    for split in "train", "test":
        with zipfile.ZipFile(f"{split}.zip", "w") as archive:
            archive.writestr("0.csv", rows(split))
    for find in find_tables, find_texts:
        splits = choose_files(find(".", "data.path"), {}, "data")
        assert shown(splits) == "train/0.csv train/1.csv | dev/0.csv | test.zip/0.csv"


def test_all_files_can_be_read_as_one_corpus(source):
    write_tables("a_train.csv", "b_test.csv")
    with pytest.raises(UsageError, match="data.split=all"):
        source(Text, path=".")
    assert origins(source(Text, path=".", split="all").train) == {"a_train.csv", "b_test.csv"}


def test_a_folder_a_class(source, tmp_path, capsys):
    write({f"{label}/{n}.txt": f"{label} {n}\nsecond line\n" for label in ("bus", "train") for n in range(10)})
    (tmp_path / "data/bus/0.txt").write_text("bus 0 café", encoding="utf-16")
    (tmp_path / "data/bus/1.txt").write_text("Un café très serré, s'il vous plaît", encoding="cp1252")
    corpus = source(Table, path=".", val_size=0, test_size=0)
    assert corpus.labels == ("bus", "train")
    assert re.search("bus/[01].txt", capsys.readouterr().err)  # the notice of an encoding
    found = {row[ID]: (row["text"], row["label"]) for row in corpus.train.to_pylist()}
    assert len(found) == 20
    assert (found["bus/0.txt"], found["train/3.txt"]) == (("bus 0 café", "bus"), ("train 3\nsecond line", "train"))


@pytest.mark.parametrize("keys", [{"path": "."}, {"path": "train", "test_path": "test"}])
def test_a_folder_a_class_under_train_and_test(source, keys):
    folders = "train/neg", "train/pos", "train/unsup", "test/neg", "test/pos"
    write({f"{folder}/{n}_7.txt": f"{folder} {n}" for folder in folders for n in range(10)})
    write(dict.fromkeys(["train/urls_pos.txt", "train/counts.feat", "ratings.txt", "README"], "other"))
    corpus = source(Table, **keys)
    assert corpus.labels == ("neg", "pos")
    assert (origins(corpus.train), origins(corpus.test)) == (set(folders[:2]), set(folders[3:]))
    assert len(corpus.train) + len(corpus.val) == len(corpus.test) == 20


def test_listed_files_are_read_whatever_their_names(source):
    write_tables("split/train/0.csv", "split/test/0.csv")
    assert len(origins(source(Table, path="split", files={"train": ["train/0.csv", "test/0.csv"]}).train)) == 2
    names = "the-night-train.txt", "how-to-test-soil.txt", "garden.txt", "kitchen.txt", "winter.txt"
    write({f"articles/{name}": "".join(f"{name} {n}\n" for n in range(20)) for name in names})
    then = source(Text, path="articles", files={"train": [names[0]], "test": [names[1]]})
    assert (origins(then.train), origins(then.test)) == ({names[0]}, {names[1]})
    assert origins(source(Text, path="articles").train) == set(names)


def clips(corpus, split):
    return {row[corpus.columns.audio[0]]: row[corpus.columns.target[0]] for row in getattr(corpus, split).to_pylist()}


def test_clip_ids_without_an_extension(source, tmp_path):
    for n in range(3):
        write_clip(f"wavs/take-{n}.wav")
    write({"metadata.csv": "".join(f"take-{n}|Up {n}.|up {n}\n" for n in range(3))})
    corpus = source(Audio, path="metadata.csv", audio=0, target=2, clips="wavs", val_size=0, test_size=0)
    assert clips(corpus, "train") == {str(tmp_path / f"data/wavs/take-{n}.wav"): f"up {n}" for n in range(3)}


@pytest.mark.parametrize("old", ["/old/box/wav/", "D:\\old\\wav\\"])
def test_a_manifest_from_another_machine(source, tmp_path, old):
    for name in "ann/1.wav", "bob/1.wav", "1.wav":
        write_clip(f"wav/{name}")
    lines = [{"audio_filepath": f"{old}{name}{old[-1]}1.wav", "text": name} for name in ("ann", "bob")]
    write({"manifest.json": "\n".join(map(json.dumps, lines))})
    corpus = source(Audio, path="manifest.json", clips="wav", val_size=0, test_size=0)
    assert clips(corpus, "train") == {str(tmp_path / f"data/wav/{name}/1.wav"): name for name in ("ann", "bob")}


def test_transcripts_beside_their_clips(source, tmp_path):
    expected = {"train": {}, "test": {}}
    for split, speaker in ("train", 11), ("train", 12), ("test", 13):
        folder = f"{split}-clean/{speaker}/300"
        write({f"{folder}/{speaker}-300.trans.txt": f"{speaker}-300-0 UP\n{speaker}-300-1 DON'T GO\n"})
        for n, words in enumerate(["UP", "DON'T GO"]):
            write_clip(f"{folder}/{speaker}-300-{n}.flac")
            expected[split][str(tmp_path / f"data/{folder}/{speaker}-300-{n}.flac")] = words
    write({"SPEAKERS.TXT": "11 | F\n"})
    corpus = source(Audio, path=".", val_size=0)
    assert {split: clips(corpus, split) for split in expected} == expected


def test_each_split_finds_the_clips_beside_its_own_table(source, tmp_path):
    for split in "train", "test":
        write_clip(f"{split}/0.wav")
        write({f"{split}/metadata.csv": f"file_name,text\n0.wav,{split}\n"})
    corpus = source(Audio, path=".", val_size=0)
    for split in "train", "test":
        assert clips(corpus, split) == {str(tmp_path / f"data/{split}/0.wav"): split}


def test_a_copy_of_a_table_under_an_unrelated_name(source, capsys):
    lines = "".join(json.dumps({"text": f"a {number}", "label": number % 2}) + "\n" for number in range(40))
    write({"formats/shop.csv": rows("a", 40), "formats/export.jsonl": lines})
    with pytest.raises(UsageError, match="two copies") as refusal:
        source(Table, path="formats")
    key, _, path = shlex.split(str(refusal.value))[-1].partition("=")
    assert key == "data.path" and len(source(Table, path=path).train) == 32

    write({"one/all.csv": rows("a", 40), "one/head.csv": rows("a", 25), "one/more.csv": rows("b", 40)})
    source(Table, path="one")
    printed = capsys.readouterr().err
    assert "head.csv starts with the same 20 rows as all.csv" in printed and "more.csv starts" not in printed


@pytest.mark.parametrize(("train", "test"), [("trn.csv", "tst.csv"), ("mytraindata.csv", "mytestdata.csv")])
def test_a_test_file_whose_word_is_glued_on_or_shortened_is_not_trained_on(source, train, test):
    write({train: rows("seen"), test: rows("unseen")})
    with pytest.raises(UsageError, match="two splits") as refusal:
        source(Table, path=".")
    advice = dict(word.removeprefix("data.").split("=") for word in shlex.split(str(refusal.value))[-2:])
    assert source(Table, **advice).test["text"].to_pylist() == [f"unseen {number}" for number in range(20)]
