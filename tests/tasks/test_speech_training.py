"""The built-in models and one's own on speech: the loss, the scores, resuming and transcribing."""

import csv
import io
import itertools
import math
import shutil
import signal

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from forks import forked
from speech_support import SMALL, audio, built, first_batch, tones, write_clips, write_table
from support import prepare, read_csv, refuse, repeatable, succeed, train

import runner
from runner.data.batch import Batch, Padded
from runner.data.padding import Bucketed, Fixed, Longest
from runner.runs.folder import RunFolder
from runner.tasks.predictor import Predictor

ODD_TESTS = {"test0.wav": "abc " * 30, "test1.wav": "Az, c!"}  # too long for its clip; with a letter that is new


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    write_table(folder / "train.tsv", write_clips(folder, 60))
    tests = write_clips(folder, 24, "test", seed=1)
    write_table(folder / "test.tsv", [row | {"sentence": ODD_TESTS.get(row["path"], row["sentence"])} for row in tests])
    return folder


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    settings = ["model.dropout=0", "optim.lr=0.02", "padding.batch_size=6", "trainer.max_epochs=12"]
    return train(tmp_path_factory.mktemp("run"), *audio(data), *SMALL, *settings, "trainer.check_val_every_n_epoch=4")


def predictions(text):
    return {row["id"]: row["prediction"] for row in csv.DictReader(io.StringIO(text))}


def test_it_learns_to_spell_and_scores_the_whole_split_as_jiwer_does(data, trained):
    with (data / "test.tsv").open() as file:
        truth = {row["path"]: row["sentence"].strip() for row in csv.DictReader(file, delimiter="\t")}
    truth["test1.wav"] = "az c"
    heard, results = predictions(trained.predictions_file.read_text()), trained.results()
    assert list(heard) == list(truth) and sum(heard[name] == truth[name] for name in truth) >= 20
    assert results["test/wer"] == pytest.approx(jiwer.wer([*truth.values()], [*heard.values()]))
    assert results["test/cer"] == pytest.approx(jiwer.cer([*truth.values()], [*heard.values()]))
    assert results["test/wer"] > 0.4 and math.isfinite(results["test/loss"])
    assert (results["data/test_rows"], results["test/not_in_loss"], results["monitor"]) == (24, 1, "val/wer")
    assert [row["reference"] for row in read_csv(trained.path / "scored.csv")] == [*truth.values()]
    worst = read_csv(trained.path / "worst.csv")
    rates = [jiwer.wer(row["reference"], row["hypothesis"]) for row in worst]
    assert rates == sorted(rates, reverse=True) and set(ODD_TESTS) <= {row["id"] for row in worst[:4]}
    assert all((row["reference"], row["hypothesis"]) == (truth[row["id"]], heard[row["id"]]) for row in worst)


def test_the_loss_is_the_sum_over_all_alignments_and_never_infinite(data):
    with prepare(*audio(data), *SMALL) as prepared:
        task = built(prepared)[1]
    logits = torch.randn(4, 4, task.num_outputs, generator=torch.Generator().manual_seed(0), requires_grad=True)
    lengths, labels = torch.tensor([4, 3, 2, 4]), torch.tensor([[5, 5], [6, 0], [5, 5], [4, 0]])
    field = Padded(torch.zeros(4, 4, 1), torch.arange(4) < lengths[:, None], intact=torch.tensor([1, 1, 1, 0]).bool())
    batch = Batch({"path": field}, {}, Padded(labels, labels > 0), torch.arange(4), torch.ones(4), True)
    losses, counts = task.losses(task.shaped(logits, batch), batch)

    def by_enumeration(row):
        chances, wanted = logits[row].detach().softmax(-1).tolist(), [n for n in labels[row].tolist() if n]
        paths = itertools.product(range(task.num_outputs), repeat=int(lengths[row]))
        fitting = [path for path in paths if [n for n, _ in itertools.groupby(path) if n] == wanted]
        return -math.log(sum(math.prod(chances[step][n] for step, n in enumerate(path)) for path in fitting))

    assert losses.tolist() == pytest.approx([by_enumeration(0), by_enumeration(1), 0, 0], rel=1e-5)
    losses.sum().backward()
    assert counts.tolist() == [2, 1, 0, 0] and logits.grad.isfinite().all() and not logits.grad[2:].any()


@pytest.mark.parametrize(
    "model",
    [
        ["model=gru", *SMALL],
        ["model=transformer", *SMALL, "model.subsample=3"],
        ["model._target_=speech_support.Strided"],
    ],
    ids=lambda each: each[0],
)
def test_a_clips_loss_and_transcript_ignore_padding_side_and_batch_mates(data, model):
    with prepare(*audio(data), *model) as prepared:
        torch.manual_seed(0)
        parts = built(prepared)

        def scored(strategy, **settings):
            padding = prepared.encoding.fit_padding(strategy(max_length="1s", **settings))
            return Predictor(*parts, padding).score(prepared.corpus.train.slice(0, 12))

        alone = scored(Longest, batch_size=1)
        for strategy, side in itertools.product((Fixed, Bucketed), ("left", "right")):
            padded = scored(strategy, side=side, batch_size=5, multiple_of=7)
            np.testing.assert_allclose(padded.losses, alone.losses, rtol=1e-5)
            assert padded.predictions.tolist() == alone.predictions.tolist() and any(alone.predictions)
        assert not np.allclose(scored(Fixed, mask=False).losses, alone.losses, rtol=1e-4)


def test_a_model_of_ones_own_is_told_the_name_of_the_frames(data, tmp_path):
    settings = [*audio(data), "model._target_=speech_support.Misnamed", "trainer.max_epochs=1"]
    told = refuse(*settings, f"hydra.run.dir={tmp_path}")
    assert (
        "forward(t) wants t" in told
        and "Did you mean 'input_features'?" in told
        and "model.inputs.t=input_features" in told
    )
    assert math.isfinite(train(tmp_path, *settings, "model.inputs.t=input_features").results()["test/loss"])


def test_a_model_of_ones_own_that_gives_too_few_steps_stops_the_run(data, tmp_path):
    told = refuse(*audio(data), "model._target_=speech_support.Strided", "model.stride=25", f"hydra.run.dir={tmp_path}")
    assert "transcript too long" in told and "data.max_unusable=0.1" in told


def test_a_clip_that_fails_only_when_decoded_is_named_and_counted(data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    for name in ("clip0.wav", "test5.wav"):
        soundfile.write(folder / "clips" / name, np.full(8000, np.nan), 8000, subtype="FLOAT")
    settings = [*audio(folder), *SMALL, "data.val_size=0", "trainer.max_epochs=2"]
    told = succeed(*settings, f"hydra.run.dir={tmp_path / 'run'}").err
    assert told.count("clip0.wav") == told.count("test5.wav") == 1
    results = RunFolder(tmp_path / "run").results()
    assert (results["data/skipped_clips"], results["test/not_in_loss"], results["data/test_rows"]) == (1, 2, 24)
    assert math.isfinite(results["test/loss"])
    assert "2 of 84 clips" in refuse(*settings, "data.max_unusable=0.02", f"hydra.run.dir={tmp_path / 'strict'}")


def test_a_killed_run_with_augmentation_resumes_to_the_same_weights(data, tmp_path):
    settings = [
        *audio(data), *SMALL, "refresh=augment", "model.dropout=0.2", "padding.batch_size=8", "trainer.max_epochs=3",
        "checkpoint.every_n_steps=2",
        "refresh.batch_transforms=[own_batch_code.send_signal,runner.data.transforms.audio.spec_augment]",
    ]  # fmt: skip
    killed = RunFolder(tmp_path / "killed")
    outcome = forked(*settings, f"hydra.run.dir={killed.path}", env={"STOP_AT": f"{signal.SIGKILL:d} 1 5"})
    assert outcome.code == -signal.SIGKILL, outcome.err
    assert "after step 10" in succeed("resume", killed.path).err
    undisturbed = train(tmp_path / "undisturbed", *settings)
    assert killed.results()["weights/digest"] == undisturbed.results()["weights/digest"]
    assert repeatable(killed.results()) == repeatable(undisturbed.results())
    assert repeatable(killed.metrics()) == repeatable(undisturbed.metrics())
    assert len({point["refresh/digest"] for point in killed.metrics() if "refresh/digest" in point}) == 3


def test_predict_takes_a_clip_a_folder_or_a_table(data, trained, tmp_path):
    model, expected = (
        shutil.copytree(trained.model_dir, tmp_path / "model"),
        predictions(trained.predictions_file.read_text()),
    )
    clip = data / "clips" / "test7.wav"
    assert predictions(succeed("predict", model, clip).out) == {str(clip): expected["test7.wav"]}
    assert predictions(succeed("predict", model, data / "test.tsv").out) == expected
    assert list(csv.reader(io.StringIO(succeed("predict", model).out))) == [
        ["path", "sentence"],
        *map(list, expected.items()),
    ]
    assert runner.load(model).predict([clip, str(clip)]) == [expected["test7.wav"]] * 2

    (folder := tmp_path / "new [1]" / "deep").mkdir(parents=True)
    soundfile.write(folder / "a.FLAC", np.stack([tones("cab ba", 44_100)] * 2, axis=1), 44_100, format="FLAC")
    (broken := folder / "b.mp3").write_bytes(b"")
    outcome = succeed("predict", model, folder.parent)
    assert predictions(outcome.out) == {str(folder / "a.FLAC"): "cab ba", str(broken): ""} and "b.mp3" in outcome.err
    assert "empty clip" in refuse("predict", model, broken) and "missing clip" in refuse(
        "predict", model, tmp_path / "c.wav"
    )
    with pytest.raises(runner.UsageError, match="b.mp3"):
        runner.load(model).predict([broken])

    listing = write_table(tmp_path / "list.tsv", [{"file": "test7.wav"}])
    assert "data.clips" in refuse("predict", model, listing, "data.audio=file")
    found = succeed("predict", model, listing, "data.audio=file", f"data.clips={clip.parent}")
    assert predictions(found.out) == {"0": expected["test7.wav"]}


def test_a_subword_vocabulary_serves_too(data):
    with prepare(*audio(data), *SMALL, "tokenizer=bpe") as prepared:
        task, batch = built(prepared)[1], first_batch(prepared)
        spelled = torch.nn.functional.one_hot(batch.target.values, task.num_outputs).repeat_interleave(2, dim=1) * 20.0
        spelled[:, 1::2, 0] = 40  # a blank after each token
        scored = task.score(task.shaped((spelled, 2 * batch.target.mask.sum(1)), batch), batch)
        assert scored.predictions.tolist() == prepared.corpus.train["sentence"].take(scored.rows).to_pylist()
        assert scored.loss < 1e-3
