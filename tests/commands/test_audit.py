"""The audit on tickets with planted faults, and the two keys that act on what it finds."""

import csv
import random
import string

import numpy as np
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_union
from support import prepare, read_csv, refuse, succeed

from runner.data.corpus import ID, Columns
from runner.data.near_duplicates import LEAST_SIMILARITY, find_twins

TOPICS = {name: [f"{name}{letter}" for letter in "abcd"] for name in ("card", "loan", "login")}


def words(rng, count):
    return ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))) for _ in range(count)]


def write(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)
    return ["data=table", f"data.path={path}", "data.text=text", "data.target=label"]


def audit(tmp_path, *arguments):
    summary = succeed("audit", *arguments, "--out", tmp_path / "issues.csv").out
    return read_csv(tmp_path / "issues.csv"), summary


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    """Every 15th label is wrong. Rows 1 to 40 come again with a greeting, and row 41 with another label."""
    rng, rows = random.Random(0), []
    filler = words(rng, 60)
    for number in range(360):
        topic = rng.choice(list(TOPICS))
        label = rng.choice([other for other in TOPICS if other != topic]) if number % 15 == 0 else topic
        text = " ".join(rng.sample(rng.choices(TOPICS[topic], k=4) + rng.sample(filler, 8), 12))
        row = {"id": f"t{number}", "text": text, "label": label, "topic": topic, "size": rng.random()}
        rows.append(row | {"queue": 100 + list(TOPICS).index(topic) ** 2 % 3 + 7 * len(topic)})
    rows[15]["text"] = "=1+1 " + rows[15]["text"]
    rows += [row | {"id": row["id"] + "b", "text": f"Hi, {row['text']}!"} for row in rows[1:41]]
    rows.append(rows[41] | {"id": "t41b", "label": next(name for name in TOPICS if name != rows[41]["label"])})
    return write(tmp_path_factory.mktemp("tickets") / "tickets.csv", rows), {row["id"]: row for row in rows}


def splits_of(*settings):
    with prepare(*settings) as prepared:
        tables = {name: getattr(prepared.corpus, name) for name in ("train", "val", "test")}
    return {row: name for name, table in tables.items() for row in table[ID].to_pylist()}


def test_the_audit_lists_the_planted_faults_and_exclude_takes_its_file(tickets, tmp_path):
    settings, rows = tickets
    issues, summary = audit(tmp_path, *settings)
    assert list(issues[0]) == ["id", "split", "issue", "score", "label", "suggested", "twin", "text"]
    assert (scores := [float(issue["score"]) for issue in issues]) == sorted(scores, reverse=True)
    labels = {issue["id"]: issue for issue in issues if issue["issue"] == "label"}
    assert labels.keys() == {name for name, row in rows.items() if row["label"] != row["topic"]}
    assert all(issue["suggested"] == rows[name]["topic"] for name, issue in labels.items())
    assert labels["t15"]["text"].startswith("'=1+1") and f"{len(labels)} labels" in summary

    before = splits_of(*settings)
    twins = [issue for issue in issues if issue["issue"] != "label"]
    assert {frozenset((one["id"], one["twin"])) for one in twins} == {
        frozenset((name, name[:-1])) for name in rows if name.endswith("b")
    }
    assert {issue["id"] for issue in twins if issue["issue"] == "conflict"} == {"t41", "t41b"}
    leaks = {
        name for name in rows for twin in (name + "b", name[:-1] * name.endswith("b")) if before.get(twin) == "train"
    }
    leaks = {name for name in leaks if before[name] != "train"}
    assert leaks and {issue["id"] for issue in twins if issue["issue"] == "leak"} == leaks

    listed = {issue["id"] for issue in issues if issue["split"] == "train"}
    after = splits_of(*settings, f"data.exclude={tmp_path / 'issues.csv'}")
    assert after == {name: split for name, split in before.items() if name not in listed}


def test_near_duplicates_as_the_group_leave_no_leak_and_all_lists_each_training_row(tickets, tmp_path):
    settings = [*tickets[0], "data.group=near_duplicates"]
    issues, _ = audit(tmp_path, *settings, "--all")
    splits = splits_of(*settings)
    assert all(splits[name] == splits[name[:-1]] for name in splits if name.endswith("b"))
    assert "leak" not in {issue["issue"] for issue in issues} and set(splits.values()) == {"train", "val", "test"}
    judged = [issue["id"] for issue in issues if (issue["issue"], issue["split"]) == ("label", "train")]
    assert sorted(judged) == sorted(name for name, split in splits.items() if split == "train")
    assert "does not go with a column" in refuse("audit", *tickets[0], "data.group=[topic,near_duplicates]")


def test_a_column_that_gives_the_label_away_is_named_and_another_is_not(tickets):
    summary = succeed("audit", *tickets[0], "data.categorical=topic", "data.numeric=[size,queue]").out
    assert "'topic' alone" in summary and "'queue' alone" in summary
    assert "'size'" not in summary and "'text'" not in summary


def test_the_data_is_not_overwritten(tickets):
    assert "would overwrite" in refuse("audit", *tickets[0], "--out", tickets[0][1].partition("=")[2])


def test_a_missing_label_among_several_is_suggested(tmp_path):
    rng, rows = random.Random(1), []
    for number in range(240):
        topics = rng.sample(list(TOPICS), 2)
        text = " ".join([word for topic in topics for word in rng.sample(TOPICS[topic], 3)] + words(rng, 3))
        rows.append({"id": number, "text": text, "label": "|".join(topics[: 1 if number % 30 == 0 else 2])})
    issues, _ = audit(tmp_path, *write(tmp_path / "rows.csv", rows), "data.label_separator=pipe")
    issues = [issue for issue in issues if issue["issue"] == "label"]
    assert sorted(int(issue["id"]) for issue in issues) == list(range(0, 240, 30))
    for issue in issues:
        assert set(issue["suggested"].split("|")) == {topic for topic in TOPICS if topic in issue["text"]}


def test_a_wrong_tag_is_suggested(tmp_path):
    rng, lines = random.Random(2), []
    for number in range(300):
        lines += [f"{word}\tO" for word in [*words(rng, 4), "to"]]
        lines += [f"{rng.choice(['Oslo', 'Rome'])}\t{'O' if number % 50 == 0 else 'B-LOC'}", ""]
    (tmp_path / "trips.conll").write_text("\n".join(lines))
    issues, _ = audit(tmp_path, "data=tagging", f"data.path={tmp_path / 'trips.conll'}")
    assert [(issue["label"], issue["suggested"]) for issue in issues] == [("O O O O O O", "O O O O O B-LOC")] * 6
    assert all(issue["text"].endswith((" to Oslo", " to Rome")) for issue in issues)


@pytest.mark.parametrize(
    "alphabet, length",
    [(string.ascii_lowercase + "    ", 80), ("ACGT", 1500), ([*map(chr, range(0x4E00, 0x5200))], 40)],
)
def test_a_copy_with_a_typo_is_a_twin_in_any_script_and_no_other_text_is(alphabet, length):
    rng = random.Random(3)
    texts = ["".join(rng.choices(alphabet, k=length)) for _ in range(300)]
    copies = [text[:20] + rng.choice(alphabet) + text[21:] for text in texts[:50]]
    twins = find_twins(pa.table({"text": [*texts, *copies, "", ""]}), Columns(text=("text",)))
    assert sorted(zip(twins.earlier, twins.later, strict=True)) == [(row, 300 + row) for row in range(50)]
    assert twins.similarity.min() >= LEAST_SIMILARITY


def test_rows_are_twins_only_if_all_their_inputs_are_alike():
    long, columns = "a long premise that two rows have in common", Columns(text=("a", "b"), categorical=("shop",))
    rows = pa.table({"a": [long] * 4, "b": ["it rains", "It rains.", "the sun shines", "it rains"], "shop": [*"xxxy"]})
    assert find_twins(rows, columns).clusters().tolist() == [0, 0, 1, 2]


def out_of_fold_probabilities(texts, labels):
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(ngram_range=(2, 4), analyzer="char_wb", sublinear_tf=True)
    features, model = (
        make_union(words, characters).fit_transform(texts),
        LogisticRegression(C=10, solver="liblinear", dual=True),
    )
    return cross_val_predict(OneVsRestClassifier(model), features, labels, cv=5, method="predict_proba")


def side_by_side(texts, classes, labels, wrong, tmp_path):
    """Return the average precision of the audit and of self-confidence, and the precision and recall of the flags.

    Self-confidence, by which cleanlab ranks, is the out-of-fold probability of the given label.
    """
    noisy = [{"text": text, "label": label} for text, label in zip(texts, classes[labels], strict=True)]
    issues, _ = audit(tmp_path, *write(tmp_path / "noisy.csv", noisy), "data.val_size=0", "data.test_size=0", "--all")
    by_row = {int(issue["id"]): float(issue["score"]) for issue in issues if issue["issue"] == "label"}
    scores = np.array([by_row[row] for row in range(len(texts))])
    self_confidence = out_of_fold_probabilities(texts, labels)[np.arange(len(texts)), labels]
    ours, theirs = (average_precision_score(wrong, doubts) for doubts in (scores, -self_confidence))
    found = np.sum(wrong & (scores >= 0.5))
    precision, recall = found / max(1, np.sum(scores >= 0.5)), found / wrong.sum()
    print(f"average precision {ours:.3f} against {theirs:.3f}; precision {precision:.2f}, recall {recall:.2f}")
    return ours, theirs, precision, recall


@pytest.mark.slow
@pytest.mark.parametrize("errors", ["random", "similar"])
def test_errors_in_real_questions_are_ranked_as_well_as_by_self_confidence(errors, real_data, tmp_path):
    """8% of the labels become any other class, or one of the three whose mean TF-IDF vectors are nearest."""
    rng = random.Random(0)
    rows = rng.sample(read_csv(real_data / "banking77" / "train.csv"), 3000)
    texts, wrong = [row["text"] for row in rows], np.arange(3000) < 240
    classes, labels = np.unique([row["category"] for row in rows], return_inverse=True)
    means = NearestCentroid().fit(TfidfVectorizer().fit_transform(texts), labels).centroids_
    others = np.argsort(-cosine_similarity(means))[:, 1 : 4 if errors == "similar" else None]
    labels[wrong] = [rng.choice(others[label]) for label in labels[wrong]]
    ours, theirs, precision, recall = side_by_side(texts, classes, labels, wrong, tmp_path)
    assert ours >= theirs and min(precision, recall) >= (0.5 if errors == "similar" else 0.8)


@pytest.mark.slow
def test_errors_among_few_uneven_classes_are_ranked_about_as_well_as_by_self_confidence(real_data, tmp_path):
    """The models confuse these classes often, which must not be taken for the labeller's doing."""
    rng = random.Random(0)
    rows = rng.sample(read_csv(real_data / "wisesight" / "train.csv"), 3000)
    classes, labels = np.unique([row["label"] for row in rows], return_inverse=True)
    wrong = np.arange(3000) < 240
    labels[wrong] = [(label + rng.randrange(1, len(classes))) % len(classes) for label in labels[wrong]]
    ours, theirs, _, _ = side_by_side([row["text"] for row in rows], classes, labels, wrong, tmp_path)
    assert ours >= theirs - 0.02


@pytest.mark.slow
def test_rare_tags_that_are_hard_to_predict_are_not_taken_for_noise(real_data, tmp_path):
    issues, _ = audit(tmp_path, "data=tagging", f"data.path={real_data / 'wnut17' / 'emerging.dev.conll'}")
    assert sum(issue["issue"] == "label" for issue in issues) < 50  # of 1,007 posts, most of which name an entity
