"""Seeded random mixes of data, tokenizer, padding, refresh and model: each trains, or exits 2 with a reason."""

import random

from support import run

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


def test_no_combination_crashes(reviews, tmp_path):
    rng, finished = random.Random(0), 0
    fixed = f"data.path={reviews} data.limit=50 logger=none trainer=cpu trainer.max_epochs=2 trainer.max_steps=12"
    for number in range(60):
        settings = f"{' '.join(map(rng.choice, CHOICES))} {fixed} model.hidden=8 model.embedding=8 refresh.workers=0"
        print(settings)
        folder = RunFolder(tmp_path / str(number))
        outcome = run(*settings.split(), f"hydra.run.dir={folder.path}")
        if outcome.code:
            assert outcome.code == 2 and outcome.err.splitlines()[-1].startswith("Error: "), outcome.err
            assert not folder.path.exists(), outcome.err
        else:
            assert folder.results()["progress/steps"] > 0 and folder.results()["test/loss"] > 0
            finished += 1
    assert finished >= 25
