"""The tokenizers work on distinct pieces, chunks and threads. Each is held to a plain version: one text at a time."""

import csv
import random
import re
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from support import hub_model, prepare, refuse, table

from runner.config.build import build_tokenizer
from runner.config.compose import compose
from runner.data.tokenizers import base as tokenizer
from runner.data.tokenizers import word_cache
from runner.data.tokenizers.backoff import Backoff
from runner.data.tokenizers.base import SPECIAL_TOKENS
from runner.data.tokenizers.subwords import BytePairs, Pretrained
from runner.data.tokenizers.vocabulary import Atoms, Characters, Spacy, Words
from runner.errors import UsageError

NOTHING = pa.chunked_array([], pa.large_string())
_PARTS = [
    *[" "] * 12, "  ", "\n", "\t", "\r\n", "\u00a0", "\u2003", "\u3000", "\u0085", "\u200b", "\u180e", "\x1c", "\x00",
    "the", "The", "cat", "a", "s", "n't", "'s", "'", "'ll", "can", "not", "Mr.", "mr.", "e.g.", "U.S.", "10", "a.m.",
    "3.5", "$", "km", ":", ")", ":)", ":))", "(", "-", "--", "...", ".", "!", '"', "_", "o", "http://a.b/c?d=1",
    "é", "e\u0301", "\u0301", "à", "…", "ß", "Ж", "日本", "😀", "<|endoftext|>", "[SEP]", "[MASK]", "<mask>", "</s>",
    "EE.", "UU.",
]  # fmt: skip


def awkward_texts(count=1500):
    rng = random.Random(0)
    texts = ["", " ", "  ", "a", " a", "a ", "", "so:) )", "EE. UU.", "x" * 300 + " y"]
    return texts + ["".join(rng.choices(_PARTS, k=rng.randint(0, 14))) for _ in range(count)]


@pytest.fixture(params=["awkward", "real"])
def texts(request):
    if request.param == "awkward":
        return awkward_texts()
    with open(request.getfixturevalue("real_data") / "toxic" / "test.csv", newline="", encoding="utf-8") as file:
        return [row["comment_text"] for row in csv.DictReader(file)][:600]


@pytest.fixture(autouse=True)
def small_chunks_on_two_threads(monkeypatch):
    monkeypatch.setattr(tokenizer, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(tokenizer, "cores", lambda: 2)


def column(texts):
    """In two chunks, the second a slice that starts within its buffers."""
    whole = pa.array(texts, pa.large_string())
    return pa.chunked_array([whole[: len(texts) // 3], whole[len(texts) // 3 :]])


def encoded(fitted, texts, frame=([], [])):
    ids, lengths = map(np.concatenate, zip(*fitted.encode(column(texts), frame), strict=True))
    assert lengths.sum() == len(ids)
    return [each.tolist() for each in np.split(ids, np.cumsum(lengths)[:-1])]


def plain_words(text):
    in_word = [each == "_" or unicodedata.category(each)[0] in "LNM" for each in text]
    return "".join(each if inside else f" {each} " for each, inside in zip(text, in_word, strict=True)).split()


def plain_lower(text):
    """A character at a time, as Arrow does it: no final sigma, and one character for a dotted I."""
    return "".join(each.lower()[0] for each in text)


def check_vocabulary(fitted, texts, cut):
    """Fitted on half of the texts, so that the rest have unknown tokens."""
    tokens, half = list(map(cut, texts)), len(texts) // 2
    counts = Counter(token for each in tokens[:half] for token in each)
    ranked = sorted(
        (each for each in counts if counts[each] >= fitted.min_count), key=lambda each: (-counts[each], each)
    )
    expected = [*SPECIAL_TOKENS, *ranked][: fitted.vocab_size]
    numbers = {token: number for number, token in enumerate(expected) if number >= len(SPECIAL_TOKENS)}
    try:
        fitted.fit(column(texts[:half]), NOTHING)
        assert fitted.words() == expected
        assert encoded(fitted, texts) == [[numbers.get(token, 1) for token in each] for each in tokens]
    finally:
        fitted.close()


@pytest.mark.parametrize("lowercase", [False, True])
def test_words(texts, lowercase):
    words = Words(vocab_size=500, min_count=2, lowercase=lowercase)
    check_vocabulary(words, texts, lambda text: plain_words(plain_lower(text) if lowercase else text))


def test_characters(texts):
    check_vocabulary(Characters(vocab_size=50), texts, list)


def test_atoms(real_data):
    molecules = (real_data / "smiles" / "chembl.csv").read_text().split()[1:400] + ["", " C%12Br [Na+] ", "[C H]l"]
    atom = re.compile(r"\[[^\]]*\]|Br|Cl|%\d\d|\S")
    check_vocabulary(Atoms(), molecules, lambda text: " ".join(atom.findall(text)).split())


@pytest.mark.parametrize(("language", "lowercase"), [("en", True), ("es", False)])
def test_spacy(language, lowercase, real_data):
    rules = pytest.importorskip("spacy").blank(language).tokenizer
    with open(real_data / "toxic" / "test.csv", newline="", encoding="utf-8") as file:
        texts = [row["comment_text"] for row in csv.DictReader(file)][:200] + awkward_texts()

    def cut(text):
        return [plain_lower(each.text) if lowercase else each.text for each in rules(text) if not each.is_space]

    check_vocabulary(Spacy(name=language, lowercase=lowercase), texts * 2, cut)


def test_a_subclass_whose_rule_spans_spaces_sees_whole_texts():
    @dataclass(kw_only=True)
    class Clauses(Words):
        def cut(self, texts):
            clauses = [each.split(",") for each in texts.to_pylist()]
            return pa.array(sum(clauses, []), pa.large_string()), np.array(list(map(len, clauses)))

    check_vocabulary(Clauses(), ["a b,c d", "a b", "c d,e f", "a b"], lambda text: text.split(","))


@pytest.mark.parametrize("lowercase", [False, True])
def test_byte_pairs_and_their_saved_copy(texts, lowercase, tmp_path):
    fitted, loaded = BytePairs(vocab_size=600, lowercase=lowercase), BytePairs()
    fitted.fit(column(texts[:300]), NOTHING)
    fitted.save(tmp_path)
    loaded.load(tmp_path)
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    expected = [[number + len(SPECIAL_TOKENS) for number in plain.encode(text).ids] for text in texts]
    assert encoded(fitted, texts) == encoded(loaded, texts) == expected


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "distilbert/distilbert-base-uncased"])
def test_pretrained(texts, name):
    folder = hub_model(name)
    plain = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    fitted = Pretrained(name=folder)
    fitted.fit(NOTHING, NOTHING)
    assert encoded(fitted, texts, fitted.frame()) == plain(texts)["input_ids"]


@pytest.mark.parametrize(
    "added",
    [
        tokenizers.AddedToken("<mask>", lstrip=True),
        tokenizers.AddedToken("<mask>", rstrip=True),
        tokenizers.AddedToken("cat", single_word=True),
        tokenizers.AddedToken("the cat"),
    ],
    ids=["eats the space before", "eats the space after", "whole word", "holds a space"],
)
def test_added_tokens(added, tmp_path):
    texts = [*awkward_texts(500), "a <mask> the cat  <mask>  a"]
    fitted = BytePairs(vocab_size=400)
    fitted.fit(column(texts), NOTHING)
    fitted.save(tmp_path)
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.add_tokens([added])
    plain.save(str(tmp_path / "tokenizer.json"))
    fitted.load(tmp_path)
    assert encoded(fitted, texts) == [[n + len(SPECIAL_TOKENS) for n in plain.encode(text).ids] for text in texts]


def test_a_full_memo_changes_nothing(monkeypatch):
    texts, fitted = awkward_texts(300), BytePairs(vocab_size=400)
    fitted.fit(column(texts), NOTHING)
    monkeypatch.setattr(word_cache, "_MOST_REMEMBERED", 10)
    with_little_room = encoded(fitted, texts)
    monkeypatch.setattr(word_cache, "_MOST_REMEMBERED", 10**6)
    assert with_little_room == encoded(fitted, texts) == encoded(fitted, texts)


@pytest.mark.parametrize("kind", [Words, Characters, Atoms, BytePairs, Backoff])
def test_only_empty_texts(kind):
    fitted = kind()
    fitted.fit(column(["a b", "a"]), NOTHING)
    assert encoded(fitted, ["", "", ""]) == [[], [], []]
    assert encoded(fitted, ["", ""], ([2], [3])) == [[2, 3], [2, 3]]
    assert list(fitted.encode(NOTHING, ([], []))) == []


def test_augmented_texts_add_tokens_but_not_counts():
    fitted = Words(min_count=2)
    fitted.fit(column(["often often rare"]), column(["rare new new"]))
    assert fitted.words()[len(SPECIAL_TOKENS) :] == ["new", "often"]
    with pytest.raises(UsageError, match="vocabulary is empty"):
        fitted.fit(column(["rare", " "]), NOTHING)


def test_fit_fraction_fits_on_that_share_of_the_training_rows_whatever_the_seed(reviews):
    def rows_seen(*overrides):
        """Each review holds its own row's mark, such as r17."""
        with prepare(*table(reviews), "tokenizer=word", "tokenizer.min_count=1", *overrides) as prepared:
            marks = {word for word in prepared.encoding.tokenizer.words() if re.fullmatch(r"r\d+", word)}
            return marks, {each.replace("n", "r") for each in prepared.corpus.train["_id"].to_pylist()}

    everything, training = rows_seen()
    quarter, _ = rows_seen("tokenizer.fit_fraction=0.25")
    assert everything == training
    assert quarter < training and len(quarter) == round(len(training) / 4)
    assert rows_seen("tokenizer.fit_fraction=0.25", "seed=1")[0] == quarter


def plain_backoff(text, known):
    """Each word with the space before it, else its parts of four characters, else their characters."""
    lines = re.sub(r" ?\n[\n ]*", "\n ", re.sub(r"[^\S\n\x1c-\x1f]+", " ", " " + re.sub(r"^[^\S\x1c-\x1f]+", "", text)))
    classes = "".join(
        "w" if each in "_\u200c\u200d" or unicodedata.category(each)[0] in "LNM" else each if each in " \n" else "."
        for each in lines
    )
    tokens = [lines[slice(*match.span())] for match in re.finditer(r" ?(?:w+|\.)|\n", classes)]
    for finer in (re.compile(" ?.{1,4}|\n").findall, list):
        tokens = [part for token in tokens for part in ([token] if token in known else finer(token))]
    return tokens


def test_backoff_and_its_saved_copy(texts, tmp_path):
    fitted, loaded = Backoff(vocab_size=400, min_count=2), Backoff()
    fitted.fit(column(texts[:300]), NOTHING)
    fitted.save(tmp_path)
    loaded.load(tmp_path)
    numbers = {token: number for number, token in enumerate(fitted.spellings()) if number >= len(SPECIAL_TOKENS)}
    expected = [[numbers.get(token, 1) for token in plain_backoff(text, numbers)] for text in texts]
    assert encoded(fitted, texts) == encoded(loaded, texts) == expected


def test_backoff_counts_each_occurrence_once_and_spells_what_it_never_saw():
    fitted = Backoff(min_count=2)
    fitted.fit(column(["a cat, carts", "the carts\nand carton"]), NOTHING)
    assert {token for token in fitted.spellings() if len(token) > 1} == {" carts", " cart"}
    (ids,) = encoded(fitted, ["  carta   carts"])
    assert [fitted.spellings()[number] for number in ids] == [" cart", "a", " carts"]
    assert fitted.decode(ids) == "carta carts"


def as_shipped(name, texts, folder, **changes):
    """The tokenizer of conf/, fitted on the texts and loaded anew."""
    config = compose([f"tokenizer={name}", *(f"tokenizer.{key}={value}" for key, value in changes.items())]).config
    fitted, loaded = build_tokenizer(config), build_tokenizer(config)
    fitted.fit(column(texts), NOTHING)
    fitted.save(folder)
    loaded.load(folder)
    return loaded


def test_shipped_byte_pairs_equal_the_librarys_on_whole_texts(texts, tmp_path):
    fitted = as_shipped("bpe", texts[:300], tmp_path, vocab_size=600)
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert encoded(fitted, texts) == [[n + len(SPECIAL_TOKENS) for n in plain.encode(text).ids] for text in texts]
    assert fitted.decode(encoded(fitted, ["it's  12,\nok"])[0]) == "it's  12,\nok"


@pytest.mark.parametrize("name", ["backoff", "bpe"])
def test_a_word_keeps_its_combining_marks(name, tmp_path):
    texts = ["बिल्ली खिड़की पानी पहाड़ी", "น้ำ ที่นี่ می\u200cروم กิน"]
    assert list(map(len, encoded(as_shipped(name, texts * 3, tmp_path), texts))) == [4, 4]


def test_byte_pairs_without_the_new_keys_cut_as_in_format_1():
    fitted = BytePairs()
    fitted.fit(column(["पानी é e\u0301"] * 3), NOTHING)
    water, composed, decomposed = encoded(fitted, ["पानी", "é", "e\u0301"])
    assert len(water) == 4 and composed != decomposed


@pytest.mark.parametrize("name", ["backoff", "bpe", "word", "char"])
def test_composed_and_decomposed_accents_are_alike(name, tmp_path):
    text = "Café 한국어 Việt"
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
    composed, decomposed = encoded(as_shipped(name, forms, tmp_path), forms)
    assert composed == decomposed and 1 not in composed


@pytest.mark.parametrize("name", ["backoff", "bpe", "word"])
def test_case_is_kept_in_unbroken_strings_and_dropped_in_prose(name, tmp_path):
    rings = ["C1CCCCC1", "c1ccccc1"]
    cyclohexane, benzene = encoded(as_shipped(name, rings * 2, tmp_path), rings)
    assert cyclohexane != benzene
    assert len(set(map(tuple, encoded(as_shipped(name, ["The cat", "the cat"], tmp_path), ["The", "the"])))) == 1


@pytest.mark.parametrize("name", ["backoff", "bpe"])
def test_a_long_run_without_spaces_becomes_many_tokens_quickly(name, tmp_path):
    bases = "".join(random.Random(0).choices("ACGT", k=300_000))
    started = time.process_time()
    fitted = as_shipped(name, [bases, "A"], tmp_path)
    (ids,) = encoded(fitted, [bases])
    assert time.process_time() - started < 8  # merging within the whole run takes 27 s
    assert len(ids) > 30_000 and fitted.decode(ids) == bases


@pytest.mark.parametrize("name", ["backoff", "bpe"])
def test_an_absurd_vocabulary_is_refused(name):
    assert "limit of 10,000,000" in refuse("inspect", f"tokenizer={name}", f"tokenizer.vocab_size={10**12}")
