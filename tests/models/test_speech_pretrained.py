"""Wav2Vec2 and Wav2Vec2-BERT, against what transformers itself makes of them."""

import csv
import re
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from speech_support import QUIET, audio, built, first_batch, tones, write_clips, write_table
from support import hub_model, prepare, read_csv, refuse, succeed, train
from wav2vec_support import TINY, write_wav2vec2

import runner
from runner.data.padding import Longest
from runner.tasks.predictor import Predictor


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Like facebook/w2v-bert-2.0: no adapter, no head and no vocabulary."""
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    config = transformers.Wav2Vec2BertConfig(**TINY, apply_spec_augment=False, conv_depthwise_kernel_size=7)
    transformers.Wav2Vec2BertModel(config).save_pretrained(folder)
    transformers.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return write_table(folder / "all.tsv", write_clips(folder, 20))


def pretrained(folder):
    return ["model=pretrained", f"model.name={folder}"]


def read_16k(path):
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, 16_000)


def plain_loop(name, paths):
    processor, model = (
        transformers.Wav2Vec2Processor.from_pretrained(name),
        transformers.Wav2Vec2ForCTC.from_pretrained(name),
    )
    with torch.no_grad():
        inputs = [processor(read_16k(path), sampling_rate=16_000, return_tensors="pt") for path in paths]
        return [processor.batch_decode(model(**each).logits.argmax(-1))[0] for each in inputs]


@pytest.mark.slow
def test_wav2vec2_base_gives_the_transcripts_of_a_plain_loop_and_jiwers_wer(real_data, tmp_path):
    name, data = hub_model("facebook/wav2vec2-base-960h"), real_data / "common_voice/en"
    settings = ["data=common_voice", f"data.path={data}", "data.limit=4", "data.val_size=0", "data.test_size=0.5"]
    folder = train(tmp_path, *settings, *pretrained(name), *QUIET, "trainer.max_epochs=0")
    heard = {row["id"]: row["prediction"] for row in read_csv(folder.predictions_file)}
    expected = plain_loop(name, [data / "clips" / each for each in heard])
    assert [*heard.values()] == expected and len(expected) == 2
    with (data / "validated.tsv").open() as file:
        truth = {
            row["path"]: re.sub("[^A-Z']+", " ", row["sentence"].upper())
            for row in csv.DictReader(file, delimiter="\t")
        }
    assert folder.results()["test/wer"] == pytest.approx(jiwer.wer([truth[each] for each in heard], expected))


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_wav2vec2_with_its_own_vocabulary_is_as_if_unpadded(clips, tmp_path, norm):
    name = write_wav2vec2(tmp_path, norm)
    with prepare(
        *audio(clips), *pretrained(name), "padding=fixed", "padding.max_length=1s", "padding.side=left"
    ) as prepared:
        rows, (model, task) = prepared.corpus.train, built(prepared)
        scored = Predictor(model, task, prepared.eval_padding).score(rows)
    assert model.masks_padding == (norm == "layer")
    assert scored.predictions.tolist() == plain_loop(name, rows["path"].to_pylist()) and any(scored.predictions)
    processor, theirs = (
        transformers.Wav2Vec2Processor.from_pretrained(name),
        transformers.Wav2Vec2ForCTC.from_pretrained(name),
    )
    for loss, row in zip(scored.losses, rows.to_pylist(), strict=True):
        inputs = processor(
            read_16k(row["path"]), text=row["sentence"].upper(), sampling_rate=16_000, return_tensors="pt"
        )
        assert loss == pytest.approx(theirs(**inputs).loss.item(), rel=1e-4)


def test_a_new_vocabulary_gets_a_new_head_and_the_front_can_be_frozen(tmp_path):
    name = write_wav2vec2(tmp_path / "model", "group")
    rows = [row | {"sentence": "xy"} for row in write_clips(tmp_path, 10)]  # with 4 special tokens, as many as before
    settings = [*audio(write_table(tmp_path / "t.tsv", rows)), *pretrained(name), "refresh=augment"]
    assert "tokenizer=char fits a new one" in succeed("inspect", *settings).err
    # Alone in its batch, a clip of one letter is shorter than the model's own time masks.
    more = [
        "tokenizer=char",
        "model.freeze_front=true",
        "optim.lr=1e-3",
        "trainer.max_epochs=1",
        "padding.batch_size=1",
    ]
    folder = train(tmp_path / "run", *settings, *more)
    before = transformers.Wav2Vec2ForCTC.from_pretrained(name).state_dict()
    shutil.rmtree(name)
    after = runner.load(folder.path).model.network.state_dict()
    change = {key: float((after[key] - before[key]).abs().max()) for key in before}
    assert max(value for key, value in change.items() if "feature_extractor" in key) == 0
    assert 0 < change["wav2vec2.encoder.layer_norm.weight"] < 0.02 and change["lm_head.weight"] > 0.3


@pytest.mark.parametrize("adapter", ["null", "false"])
def test_wav2vec2_berts_features_lengths_and_loss_are_its_own(bert, clips, tmp_path, adapter):
    with prepare(
        *audio(clips), *pretrained(bert), f"model.adapter={adapter}", "model.dropout=0", "data.max_unusable=1"
    ) as prepared:
        (model, task), batch = built(prepared), first_batch(prepared)
        rows, field = prepared.corpus.train.take(batch.rows.numpy()), batch.fields["path"]
        planned = prepared.encoding.encode(rows).lengths[:, 0].tolist()
        alone = Predictor(model, task, prepared.encoding.fit_padding(Longest(batch_size=1))).score(rows)
    extractor = transformers.SeamlessM4TFeatureExtractor.from_pretrained(bert)
    inputs = extractor([read_16k(path) for path in rows["path"].to_pylist()], sampling_rate=16_000, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert planned == field.mask.sum(1).tolist() == real.sum(1).tolist() and len(set(planned)) > 3
    torch.testing.assert_close(field.values[field.mask], inputs["input_features"][real])

    model.network.save_pretrained(tmp_path)
    theirs = transformers.Wav2Vec2BertForCTC.from_pretrained(tmp_path)
    assert theirs.config.add_adapter == (adapter == "null")
    labels = batch.target.values.masked_fill(~batch.target.mask, -100)
    expected = theirs(field.values, attention_mask=field.mask.long(), labels=labels).loss
    torch.testing.assert_close(task.training_losses(task.shaped(model.train()(batch), batch), batch)[0].sum(), expected)
    with torch.no_grad():
        np.testing.assert_allclose(
            task.score(task.shaped(model.eval()(batch), batch), batch).losses, alone.losses, rtol=1e-5
        )


def test_layerdrop_never_skips_the_adapter(bert, clips):
    with prepare(*audio(clips), *pretrained(bert), "model.dropout=0.9", "data.max_unusable=1") as prepared:
        model, batch = built(prepared)[0], first_batch(prepared)
    assert {model(batch)[0].shape[1] for _ in range(5)} == {(batch.fields["path"].mask.shape[1] + 1) // 2}


@pytest.mark.slow
def test_a_tiny_wav2vec2_bert_overfits_turkish_clips(bert, real_data, tmp_path):
    data = [
        "data=common_voice",
        f"data.path={real_data / 'common_voice/tr'}",
        "data.limit=3",
        "data.val_size=0",
        "data.test_size=0",
    ]
    settings = ["model.dropout=0", "optim.lr=1e-2", "trainer.max_epochs=80", "trainer.check_val_every_n_epoch=80"]
    folder = train(tmp_path, *data, *pretrained(bert), *QUIET, *settings)
    with prepare(*data) as prepared:
        rows = prepared.corpus.train
    spoken = [text.replace("I", "ı").replace("İ", "i").lower() for text in rows["sentence"].to_pylist()]
    spoken = [" ".join(re.findall(r"[\w']+", text)) for text in spoken]
    predictor = runner.load(folder.path)
    assert predictor.predict(rows["path"].to_pylist()) == spoken and set("".join(spoken)) & set("ışğ")
    assert predictor.model.network.config.add_adapter


def test_the_shortest_clip_is_transcribed(bert, clips, tmp_path):
    soundfile.write(tmp_path / "click.wav", tones("a")[400:403], 8000)
    for name in (bert, write_wav2vec2(tmp_path, "group")):
        with prepare(*audio(clips), *pretrained(name), "data.max_unusable=1") as prepared:
            (transcript,) = Predictor(*built(prepared), prepared.eval_padding).predict([tmp_path / "click.wav"])
        assert isinstance(transcript, str)


def test_what_a_pretrained_speech_model_cannot_take_is_refused(bert, clips, tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    assert "name a Wav2Vec2 or Wav2Vec2-BERT" in refuse("inspect", *audio(clips), *pretrained(tmp_path))
    assert "brings its own" in refuse("inspect", *audio(clips), *pretrained(bert), "data.sample_rate=8000")
    assert "needs tokenizer=pretrained" in refuse("inspect", *audio(clips), *pretrained(bert), "tokenizer=word")


def test_init_from_keeps_the_head_that_was_taught_to_write(bert, clips, tmp_path):
    first = train(tmp_path / "first", *audio(clips), *pretrained(bert), "trainer.max_epochs=1", "optim.lr=0.01")
    second = train(tmp_path / "second", *audio(clips), *pretrained(first.model_dir), "trainer.max_epochs=0")
    assert second.results()["test/loss"] == pytest.approx(first.results()["test/loss"], rel=1e-5)
