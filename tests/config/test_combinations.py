"""Seeded random mixes of data, tokenizer, padding, refresh and model: each trains, unless a listed rule forbids it."""

import random
import re

import pytest
from support import run, slow_but

from runner.runs.folder import RunFolder

COLUMNS = "data=table data.text=review data.target="
CHOICES = [
    [
        *(COLUMNS + each for each in ("mood", "stars", "price", "[liked,long]", "price data.target_scale=log")),
        f"{COLUMNS}mood data.text=[review,title] data.categorical=shop data.numeric=weight",
        f"{COLUMNS}mood data.text=title data.class_weights=balanced data.window_rows=30",
        f"{COLUMNS}null data.task=language_model",
        "data=text data.text=review data.epoch_rows=40",
    ],
    [
        "tokenizer=backoff",
        "tokenizer=word",
        "tokenizer=char",
        "tokenizer=bpe tokenizer.vocab_size=300",
        "tokenizer=word tokenizer.fit_fraction=0.1",
    ],
    [
        f"padding={each}"
        for each in (
            "fixed",
            "longest",
            "bucketed",
            "bucketed padding.buckets=3",
            "bucketed padding.buckets=[2,9]",
            "packed",
        )
    ],
    [f"padding.max_length={each}" for each in (1, 9, 24, 24, 24, "null")],
    ["padding.batch_size=1", "padding.batch_size=7", "padding.batch_size=500", "padding.batch_tokens=96"],
    ["", "padding.side=left", "padding.mask=false", "padding.side=left padding.mask=false", "padding.truncate=both"],
    ["", "", "padding.multiple_of=8", "padding.min_width=5", "padding.eval=fixed", "padding.eval.side=left"],
    [
        *(
            f"refresh={each}"
            for each in ("never", "augment", "curriculum", "resample", "augment refresh.splits=[train,val]")
        ),
        "refresh.transforms=[{_target_:runner.data.transforms.text.chunks,length:3}] refresh.splits=[train,val]",
        "refresh.batch_transforms=[runner.data.transforms.batches.mask_span] "
        "refresh.stages=[{epoch:1,padding:longest}]",
    ],
    ["model=gru", "model=lstm model.layers=2", "model=transformer", "model=transformer model.pooling=last"],
    [
        "",
        "",
        "trainer.accumulate_grad_batches=3",
        "trainer.val_check_interval=0.4",
        "data.val_size=0",
        "trainer.precision=bf16-mixed",
    ],
]


LANGUAGE_MODEL = "data=text|language_model"
NO_LIMIT = "max_length=null"
# The words of a refusal, and the patterns that together call for it. A pattern after ! must be absent.
FORBIDDEN = {
    "Packing is for language models": ["padding=packed", f"!{LANGUAGE_MODEL}"],
    "Packing needs a padding.max_length": ["padding=packed", NO_LIMIT],
    "padding.mask=false cannot apply to packing": ["padding=packed", "mask=false"],
    "Fixed padding needs a padding.max_length": ["padding=fixed|eval=fixed", NO_LIMIT],
    "padding.truncate cannot apply to a language model": [LANGUAGE_MODEL, "truncate=both"],
    "goes past padding.max_length=1": [r"buckets=\[2,9", "max_length=1 "],
    "padding.min_width=5 is above": ["min_width=5", "max_length=1 "],
    "Resampling classes cannot apply": ["refresh=resample", f"{LANGUAGE_MODEL}|target=price"],
    "model.pooling cannot apply": [LANGUAGE_MODEL, "pooling=last"],
    "there are no validation rows": [r"splits=\[train,val", "val_size=0"],
}
# Whether a tenth of the short titles has a word twice depends on the rows, so this one may be refused or may train.
DOUBTFUL = {"The vocabulary is empty": ["text=title", "fit_fraction=0.1"]}


def called_for(rules, settings):
    def holds(pattern):
        return bool(re.search(pattern.lstrip("!"), settings)) != pattern.startswith("!")

    return [words for words, patterns in rules.items() if all(map(holds, patterns))]


@pytest.mark.parametrize("count", slow_but([12, 60], 12))
def test_a_combination_trains_unless_a_rule_forbids_it(reviews, tmp_path, count):
    rng, finished = random.Random(0), 0
    fixed = f"data.path={reviews} data.limit=50 logger=none trainer=cpu trainer.max_epochs=2 trainer.max_steps=12"
    for number in range(count):
        settings = f"{' '.join(map(rng.choice, CHOICES))} {fixed} model.hidden=8 model.embedding=8 refresh.workers=0"
        print(settings)
        folder = RunFolder(tmp_path / str(number))
        outcome = run(*settings.split(), f"hydra.run.dir={folder.path}")
        reasons = called_for(FORBIDDEN, settings)
        if outcome.code or reasons:
            reasons += called_for(DOUBTFUL, settings)
            assert outcome.code == 2 and any(words in outcome.err.splitlines()[-1] for words in reasons), outcome.err
            assert not folder.path.exists(), outcome.err
        else:
            assert folder.results()["progress/steps"] > 0 and folder.results()["test/loss"] > 0
            finished += 1
    assert finished >= count * 5 / 12
