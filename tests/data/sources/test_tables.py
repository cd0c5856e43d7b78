import csv
import gzip
import json
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from support import TINY, inspect, prepare, read_csv, refuse, succeed, table, train

SPLITS = ("train", "val", "test")
HEADER = ["id", "text", "label", "size"]
TEXTS = ["très bien", "NA", "null", "007", "12e345", 'she said "no", twice', "two\nlines", "a;b\tc", "garçon €5"]
ROWS = [
    [f"{n:03}", f"{TEXTS[n % 9]}{'' if n < 9 else f' {n}'}", "oui" if n % 2 else "non", 1000 + n / 4] for n in range(45)
]


def write(path, rows, encoding="utf-8", before="", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_excel(path):
    book = openpyxl.Workbook()
    for row in [["Reviews, 2024"], [], HEADER, *ROWS]:
        book.active.append(row)
    book.save(path)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(write(path.with_name("inner.csv"), [HEADER, *ROWS]), "inner.csv")


def records():
    return [dict(zip(HEADER, row, strict=True)) for row in ROWS]


SAVED_AS = {
    "semicolons_and_decimal_commas": lambda path: write(
        path, [HEADER, *([*row[:3], str(row[3]).replace(".", ",")] for row in ROWS)], delimiter=";"
    ),
    "tabs": lambda path: write(path, [HEADER, *ROWS], delimiter="\t"),
    "sep_line": lambda path: write(path, [HEADER, *ROWS], before="sep=|\r\n", delimiter="|"),
    "bom": lambda path: write(path, [HEADER, *ROWS], "utf-8-sig"),
    "utf16": lambda path: write(path, [HEADER, *ROWS], "utf-16", delimiter="\t"),
    "windows": lambda path: write(path, [HEADER, *ROWS], "cp1252"),
    "old_mac": lambda path: path.write_bytes(
        write(path, [HEADER, *ROWS], lineterminator="\n").read_bytes().replace(b"\n", b"\r")
    ),
    "title": lambda path: write(path, [["Reviews of 2024"], [], HEADER, *ROWS]),
    "empty_rows_and_columns": lambda path: write(path, [["", *row, ""] for row in [HEADER, [""] * 4, *ROWS, [""] * 4]]),
    "shouted_header": lambda path: write(path, [[f" {name.upper()} " for name in HEADER], *ROWS]),
    "all_quoted": lambda path: write(path, [HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "json": lambda path: path.write_text(json.dumps(records(), indent=1)),
    "json_lines": lambda path: path.write_text("\n".join(map(json.dumps, records()))),
    "parquet": lambda path: pyarrow.parquet.write_table(pa.Table.from_pylist(records()), path),
    "gzip": lambda path: path.write_bytes(gzip.compress(write(path, [HEADER, *ROWS]).read_bytes())),
    "zip": write_zip,
    "excel": write_excel,
}


def read(path, *columns):
    columns = columns or ("data.text=text", "data.target=label", "data.numeric=size")
    return inspect("data=table", f"data.path={path}", "tokenizer=char", *columns, "--rows", "9")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(write(tmp_path_factory.mktemp("clean") / "clean.csv", [HEADER, *ROWS]))


def test_text_stays_as_written(clean):
    assert [row["text"] for row in clean["rows"]] == TEXTS


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_saved_another_way_has_the_same_digest(clean, tmp_path, way):
    SAVED_AS[way](tmp_path / "saved")  # no ending: the content decides the format
    assert read(tmp_path / "saved")["data/digest"] == clean["data/digest"]


def test_a_table_without_a_header_has_the_same_digest_and_a_changed_cell_another(clean, tmp_path):
    bare = read(write(tmp_path / "bare.csv", ROWS), "data.text=1", "data.target=2", "data.numeric=3")
    assert bare["data/digest"] == clean["data/digest"]
    changed = write(tmp_path / "changed.csv", [HEADER, *ROWS[:-1], [*ROWS[-1][:3], 1]])
    assert read(changed)["data/digest"] != clean["data/digest"]


@pytest.mark.parametrize(
    ("target", "more", "task", "labels"),
    [
        ("mood", [], "binary", ["happy", "sad"]),
        ("liked", [], "binary", ["0", "1"]),
        ("shop", [], "multiclass", ["a", "b", "c"]),
        ("stars", [], "multiclass", ["1", "2", "4", "5"]),
        ("stars", ["data.task=regression"], "regression", ["stars"]),
        ("price", [], "regression", ["price"]),
        ("[liked,long]", [], "multilabel", ["liked", "long"]),
        ("mood", ["data.labels=[sad,happy]"], "binary", ["sad", "happy"]),
    ],
)
def test_the_task_is_inferred_and_labels_keep_their_names(reviews, target, more, task, labels):
    facts = inspect(*table(reviews, target), *more)
    assert (facts["task"], facts["labels"]) == (task, labels)


@pytest.mark.parametrize(("usual", "odd"), [("01", "-1"), (("yes", "no"), "Yes"), ("123", "n.a"), ("012", "-1")])
def test_an_odd_label_is_refused_with_its_line_and_can_be_left_out(tmp_path, usual, odd):
    rows = [[f"text {n}", odd if n == 7 else "" if n == 9 else usual[n % len(usual)]] for n in range(60)]
    settings = table(write(tmp_path / "odd.csv", [["review", "mood"], *rows]))
    message = refuse("inspect", *settings)
    assert "line 9" in message and f"'{odd}'" in message and "data.drop_labels" in message
    facts = inspect(*settings, f"data.drop_labels=['{odd}']")
    assert facts["data/dropped_rows"] == 2
    assert sum(facts[f"data/{split}_rows"] for split in SPLITS) == 58
    assert set(facts["labels"]) == set(usual)


def split_column(name, *settings):
    with prepare(*settings) as prepared:
        return [set(getattr(prepared.corpus, split)[name].to_pylist()) for split in SPLITS]


def test_the_folds_test_every_row_once(reviews):
    folds = [split_column("_id", *table(reviews), "data.folds=5", f"data.fold={fold}") for fold in range(5)]
    assert sorted(each for _, _, test in folds for each in test) == sorted(row["id"] for row in read_csv(reviews))
    assert all(len(train | val | test) == len(train) + len(val) + len(test) == 120 for train, val, test in folds)


def test_groups_and_duplicates_stay_in_one_split(tmp_path):
    rows = [[f"text {n % 100}", n % 2, f"author {n % 25}"] for n in range(300)]
    settings = table(write(tmp_path / "groups.csv", [["review", "mood", "author"], *rows]))
    assert sum(map(len, split_column("review", *settings))) == 100
    assert sum(map(len, split_column("author", *settings, "data.extra=author"))) > 25
    assert sum(map(len, split_column("author", *settings, "data.extra=author", "data.group=author"))) == 25


def test_a_limit_keeps_that_many_rows_and_counts_the_rest(reviews):
    facts = inspect(*table(reviews), "data.limit=50")
    assert [facts[f"data/{split}_rows"] for split in (*SPLITS, "dropped")] == pytest.approx([40, 5, 5, 70], abs=1)
    assert sum(facts[f"data/{split}_rows"] for split in (*SPLITS, "dropped")) == 120


def test_a_folders_own_splits_win_and_a_glob_joins_files(tmp_path):
    for name, rows in [("train", ROWS[:30]), ("validation", ROWS[30:36]), ("test", ROWS[36:])]:
        write(tmp_path / f"{name}.csv", [HEADER, *rows])
    facts = read(tmp_path)
    assert [facts[f"data/{split}_rows"] for split in SPLITS] == [30, 6, 9]
    assert "data.val_size cannot apply" in refuse(
        "inspect", "data=table", f"data.path={tmp_path}", "data.text=text", "data.target=label", "data.val_size=0.2"
    )
    for number in range(3):
        write(tmp_path / f"part-{number}.csv", [HEADER, *ROWS[15 * number : 15 * number + 15]])
    assert sum(read(tmp_path / "part-*.csv")[f"data/{split}_rows"] for split in SPLITS) == 45


def test_each_text_field_has_its_own_limit(reviews):
    settings = [*table(reviews), "data.text=[review,title]", "padding=fixed", "padding.max_length={review:9,title:3}"]
    with prepare(*settings) as prepared:
        fields = next(prepared.test.batches()).fields
    assert {name: field.values.shape[1] for name, field in fields.items()} == {"review": 9, "title": 3}


@pytest.mark.parametrize(("role", "column"), [("categorical", "mood"), ("numeric", "price")])
def test_a_categorical_or_numeric_column_alone_can_carry_the_answer(reviews, tmp_path, role, column):
    settings = [*table(reviews, "liked"), *TINY, "data.text=title", f"data.{role}={column}", "optim.lr=0.02"]
    assert train(tmp_path, *settings, "trainer.max_epochs=8").results()["test/auc"] > 0.95


def test_mercaris_layout_gives_rmsle_and_a_submission(tmp_path):
    names = ["name", "item_condition_id", "category_name", "brand_name", "price", "shipping", "item_description"]
    rows = [
        [f'{n}" monitor', n % 5 + 1, f"Tech/Screens/{n % 3}", "Acme" * (n % 2), n % 40, n % 2, "used"]
        for n in range(80)
    ]
    for file, header in [("train.tsv", ["train_id", *names]), ("test.tsv", ["test_id", *names[:4], *names[5:]])]:
        kept = [[n, *(row if "price" in header else row[:4] + row[5:])] for n, row in enumerate(rows)]
        (tmp_path / file).write_text("\n".join("\t".join(map(str, row)) for row in [header, *kept]))
    folder = train(tmp_path / "run", "data=mercari", f"data.path={tmp_path}", *TINY, "trainer.max_epochs=1")
    results = folder.results()
    assert results["monitor"] == "val/rmsle" and results["test/rmsle"] > 0
    assert sum(results[f"data/{split}_rows"] for split in SPLITS) == 80
    lines = succeed("predict", folder.path).out.splitlines()
    assert lines[0] == "test_id,price" and len(lines) == 81


def test_the_listings_experiment_reads_every_kind_of_column(real_data):
    facts = inspect("experiment=listings", f"data.path={real_data / 'listings'}", "--rows", "1")
    assert sum(facts[f"data/{split}_rows"] for split in (*SPLITS, "dropped")) == 7256
    assert {"description", "room_type", "beds", "price"} <= facts["rows"][0].keys()


@pytest.mark.slow
def test_a_column_ablation_gets_a_verdict_only_on_the_same_rows(reviews, tmp_path):
    for name, held in (("moving", []), ("held", ["data.group=id"])):
        sweep = [*table(reviews), "model=bag", *TINY[2:], "trainer.max_steps=1", *held, "data.numeric=weight,price"]
        succeed("-m", *sweep, "seed=0,1", f"hydra.sweep.dir={tmp_path / name}")
        compared = succeed("compare", tmp_path / name, "--baseline", "data.numeric=weight", "--json").out
        (difference,) = json.loads(compared)["differences"]
        assert (difference["verdict"] == "no verdict") == (difference["p"] is None) == (not held)
        assert ("same data.group" in compared) == ("different data" in compared) == (not held)


def test_blank_texts_do_not_all_land_in_one_split(tmp_path):
    path = write(
        tmp_path / "blank.csv", [["review", "mood"], *([f"text {n}" * bool(n % 5), n % 2] for n in range(500))]
    )
    for seed in range(5):
        with prepare(*table(path), f"data.split_seed={seed}") as prepared:
            texts = prepared.corpus.test["review"].to_pylist()
        assert len(texts) == 50 and 2 <= texts.count("") <= 20


def test_labels_are_matched_by_value_and_keep_their_spelling(tmp_path):
    rows = [
        [f"text {n}", bool(n % 2), "-999.00" if n < 4 else n + 0.5, ["1.1", "1.10", "1.2"][n % 3]] for n in range(60)
    ]
    path = write(tmp_path / "labels.csv", [["review", "mood", "price", "section"], *rows])
    assert inspect(*table(path), "data.labels=[True,False]", "data.class_weights=balanced")["labels"] == [
        "True",
        "False",
    ]
    assert inspect(*table(path, "price"), "data.drop_labels=[-999]")["data/dropped_rows"] == 4
    assert "are one class" in succeed("inspect", *table(path, "section"), "data.task=multiclass").err
    assert inspect(*table(path, "section"), "data.labels=['1.1','1.10','1.2']")["labels"] == ["1.1", "1.10", "1.2"]


def test_extra_columns_count_in_the_digest_and_reserved_names_are_refused(tmp_path):
    paths = [
        write(
            tmp_path / f"{k}.csv", [["review", "mood", "note", "_id"], *([f"text {n}", n % 2, k, n] for n in range(30))]
        )
        for k in "ab"
    ]
    assert len({inspect(*table(each), "data.extra=note")["data/digest"] for each in paths}) == 2
    assert "Rename" in refuse("inspect", *table(paths[0]), "data.group=_id")


@pytest.mark.parametrize("refresh", ["augment", "resample"])
def test_transforms_that_make_no_new_word_leave_the_vocabulary_alone(reviews, refresh):
    vocabularies = []
    for option in ("never", refresh):
        with prepare(
            *table(reviews, "stars"), "tokenizer.fit_fraction=0.05", f"refresh={option}", "refresh.workers=0"
        ) as prepared:
            vocabularies.append(prepared.encoding.tokenizer.words())
    assert vocabularies[0] == vocabularies[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [("data.folds=5000 data.fold=0", "data.folds=5000 leaves fold 0"), (f"data.split_seed={2**64}", "below 2**64")],
)
def test_a_split_that_cannot_be_made_names_its_own_key(reviews, keys, message):
    assert message in refuse("inspect", *table(reviews), *keys.split())
