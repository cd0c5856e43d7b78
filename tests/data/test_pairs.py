"""`data.pair`, against the tokenizer's own pairs, and the correlations of regression, against scipy."""

import csv
import io
import itertools

import numpy as np
import pyarrow as pa
import pytest
import scipy.stats
import transformers
from support import TINY, prepare, read_csv, refuse, succeed, table, train
from tiny_checkpoints import fine_tuning, write_checkpoint

import runner
from runner.data.held_out import HeldOut

PAIR = ["data.text=null", "data.pair=[review,title]"]


@pytest.mark.parametrize("family", ["bert", "roberta", "xlnet", "qwen3"])
@pytest.mark.parametrize(("limit", "truncate", "side"), [(10, "head", "right"), (11, "tail", "left")])
def test_pairs_are_the_tokenizers_own_with_the_longer_text_cut_first(reviews, tmp_path, family, limit, truncate, side):
    checkpoint = write_checkpoint(tmp_path, family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, truncation_side=side)
    lengths = list(itertools.product(range(13), repeat=2))
    first = [" ".join(f"w{n}" for n in range(length)) for length, _ in lengths]
    second = [" ".join(f"w{n + 20}" for n in range(length)) for _, length in lengths]
    expected = tokenizer(first, second, truncation="longest_first", max_length=limit)
    padding = [f"padding.max_length={limit}", f"padding.truncate={truncate}", f"padding.side={side}"]
    with prepare(
        *[each for each in fine_tuning(reviews, checkpoint) if "max_length" not in each], *PAIR, *padding
    ) as prepared:
        rows = pa.table([first, second], schema=pa.schema({"review": pa.large_string(), "title": pa.large_string()}))
        batches = list(HeldOut.of(rows, prepared.encoding, prepared.eval_padding).batches())
    assert sum(len(batch.rows) for batch in batches) == len(lengths)
    for batch in batches:
        (field,) = batch.fields.values()
        ours = {"input_ids": field.values, **field.extras}
        assert ours.keys() == expected.keys() - {"attention_mask"}
        for (place, row), name in itertools.product(enumerate(batch.rows), ours):
            assert ours[name][place][field.mask[place]].tolist() == expected[name][row], lengths[row]


def test_a_built_in_model_trains_on_transformed_pairs_and_predicts_them(reviews, tmp_path):
    overrides = [*table(reviews, "price"), *PAIR, *TINY, "refresh=augment", "refresh.workers=0", "trainer.max_epochs=2"]
    folder = train(tmp_path / "run", *overrides)
    rows = {row["id"]: row for row in read_csv(reviews)}
    tested = [rows[row["id"]] | row for row in read_csv(folder.predictions_file)]
    predicted, truth = ([float(row[name]) for row in tested] for name in ("prediction", "price"))
    assert folder.results()["test/pearson"] == pytest.approx(scipy.stats.pearsonr(predicted, truth)[0], abs=1e-4)
    assert folder.results()["test/spearman"] == pytest.approx(scipy.stats.spearmanr(predicted, truth)[0], abs=1e-4)
    np.testing.assert_allclose(runner.load(folder.path).predict(tested), predicted, rtol=1e-4)
    (tmp_path / "new.csv").write_text("b,a\n" + "".join(f"{row['title']},{row['review']}\n" for row in tested))
    output = succeed("predict", folder.path, tmp_path / "new.csv", "data.pair=[a,b]").out
    np.testing.assert_allclose(
        [float(row["prediction"]) for row in csv.DictReader(io.StringIO(output))], predicted, rtol=1e-4
    )


def test_the_datamodule_names_a_pairs_tensors_as_transformers_does(reviews, tmp_path):
    data = runner.datamodule([*fine_tuning(reviews, write_checkpoint(tmp_path))[:7], *PAIR])
    batch = next(iter(data.train_dataloader()))
    assert set(batch) == {"input_ids", "attention_mask", "token_type_ids", "labels"}
    assert transformers.BertForSequenceClassification.from_pretrained(tmp_path)(**batch).loss.isfinite()


def test_a_mixture_takes_a_pair(reviews):
    sources = [f"+data.sources.a.path={reviews}", "data.target=mood", "data.pair=[review,title]", "tokenizer=word"]
    with prepare("data=mix", *sources) as prepared:
        assert list(prepared.encoding.sequences) == ["review+title"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.pair=[title]"], "data.pair takes two columns"),
        (["data.pair=[review,title]"], "'review' is named twice"),
        ([*PAIR, "data.target=null", "data.task=language_model"], "data.pair cannot apply"),
        ([*PAIR, "padding.max_length=2"], "padding.max_length must be 3 or more"),
    ],
)
def test_what_is_no_pair_is_refused(reviews, overrides, message):
    assert message in refuse("inspect", *table(reviews), *overrides)
