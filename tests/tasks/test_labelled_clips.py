"""Clips with the tasks of a table, by the built-in models and by pretrained speech encoders."""

import numpy as np
import pytest
import soundfile
import transformers
from contract_cases import Case
from support import read_csv, refuse, succeed, train

import runner
from runner.errors import UsageError


@pytest.mark.parametrize("family", ["wav2vec2", "whisper"])
def test_the_pipeline_of_transformers_gives_an_export_the_answers_of_the_run(tmp_path, family):
    folder = train(tmp_path / "run", *Case("labelled clips", family, "data.task=multiclass").overrides(tmp_path))
    succeed("export", folder.path, "--out", tmp_path / "export")
    clip = tmp_path / "data" / read_csv(tmp_path / "data/clips.csv")[0]["path"]
    theirs = transformers.pipeline("audio-classification", str(tmp_path / "export"))(soundfile.read(clip)[0])
    ours = runner.load(folder.path).predict([str(clip)])[0]
    assert {answer["label"]: answer["score"] for answer in theirs} == pytest.approx(ours, abs=1e-4)
    assert {"baseline/frozen/test/accuracy", "start/val/accuracy"} <= folder.results().keys()


def test_a_labelled_clip_is_cut_at_the_limit_and_never_taken_for_silence(tmp_path):
    settings = Case("labelled clips", "gru", "data.task=multiclass padding.max_length=0.2s").overrides(tmp_path)
    folder = train(tmp_path / "run", *settings)
    assert folder.results()["padding/truncated_share"] == 1
    model = runner.load(folder.path)
    clip = tmp_path / "data" / read_csv(tmp_path / "data/clips.csv")[0]["path"]
    ((_, batch),) = model.outputs(model._table([str(clip)]))
    assert soundfile.info(clip).duration > 0.3 and batch.fields["path"].mask.sum() == 20
    with pytest.raises(UsageError, match=r"none\.wav is missing, empty or corrupt"):
        model.predict([str(tmp_path / "none.wav")])


def test_a_whisper_classifier_tells_of_long_clips_and_refuses_unmasked_padding(tmp_path):
    settings = Case("labelled clips", "whisper", "data.task=multiclass trainer.max_steps=1").overrides(tmp_path)
    assert "padding.mask=false cannot apply" in refuse(*settings, "padding.mask=false")
    clip = tmp_path / "data" / read_csv(tmp_path / "data/clips.csv")[0]["path"]
    soundfile.write(clip, np.resize(soundfile.read(clip)[0], 31 * 16_000), 16_000)
    assert "Whisper hears only the first 30 s of 1 " in succeed(*settings, f"hydra.run.dir={tmp_path / 'run'}").err
    assert "Heard only in their first 30 s" in succeed("predict", tmp_path / "run", tmp_path / "data/clips.csv").err


def test_a_few_distinct_transcripts_get_a_notice_that_names_the_key(tmp_path):
    settings = [*Case("labelled clips", "gru").overrides(tmp_path), "trainer.max_epochs=0"]
    told = "If they are classes, such as speakers or commands, set data.task=multiclass."
    assert told in succeed(*settings, f"hydra.run.dir={tmp_path / 'a'}").err
    assert told not in succeed(*settings, "data.task=ctc", f"hydra.run.dir={tmp_path / 'b'}").err
    assert told not in succeed(*settings, "data.target=sentence", f"hydra.run.dir={tmp_path / 'c'}").err


def test_a_pretrained_speech_model_refuses_other_columns(tmp_path):
    settings = Case("labelled clips", "wav2vec2", "data.task=multiclass").overrides(tmp_path)
    assert "reads the clips alone" in refuse(*settings, "data.categorical=sentence")


@pytest.mark.slow
@pytest.mark.parametrize("column", ["speaker", "sentence"])
def test_the_default_model_tells_speakers_and_digits(real_data, tmp_path, column):
    settings = ["data=audio", f"data.path={real_data}/fsdd", "data.task=multiclass", f"data.target={column}"]
    assert train(tmp_path / "run", *settings, "logger=none").results()["test/accuracy"] >= 0.95
