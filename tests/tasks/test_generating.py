"""Encoder-decoders, and what models write: against `transformers`, sacreBLEU and plain versions of the searches."""

import csv
import itertools
import json
import random
import shutil

import numpy as np
import pytest
import sacrebleu
import tokenizers
import torch
import transformers
from rank_support import as_ranks, assert_same_run
from speech_support import write_clips, write_table
from support import TINY, hub_model, prepare, read_csv, refuse, run, succeed, table, train

import runner
from runner.data.audio.effects import Clip
from runner.data.held_out import HeldOut
from runner.data.padding import Bucketed, Fixed
from runner.data.padding.steps import plan_steps
from runner.models.search import Search, search
from runner.runs.folder import RunFolder

WORDS = list("abcdef")
QUIET = ["logger=none", "trainer.accelerator=cpu", "generate.max_length=12"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The answer is the input backwards. Every third input has a second reference, with a word more."""
    path, rng = tmp_path_factory.mktemp("pairs") / "pairs.csv", random.Random(0)
    inputs = dict.fromkeys(" ".join(rng.choices(WORDS, k=rng.randint(1, 5))) for _ in range(200))
    with open(path, "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["question", "answer"])
        for number, text in enumerate(inputs):
            rows.writerows([(text, text[::-1]), (text, f"{text[::-1]} a")][: 1 + (number % 3 == 0)])
    return path


def seq2seq(path, *more):
    return ["data=seq2seq", f"data.path={path}", "data.text=question", "data.target=answer", *QUIET, *more]


def outputs_of(folder):
    return [json.loads(line) for line in (folder.path / "outputs.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(pairs, tmp_path_factory):
    own = "generate.metrics={ratio:own_metrics.length_ratio,most:own_metrics.most_references}"
    settings = ["model.hidden=24", "model.embedding=16", "optim.lr=0.02", "trainer.max_epochs=12", own]
    settings += ["trainer.check_val_every_n_epoch=4", "monitor.metric=val/exact", "padding.batch_size=16"]
    return train(tmp_path_factory.mktemp("trained"), *seq2seq(pairs, *settings))


def test_the_scores_follow_from_the_saved_outputs(trained):
    results, records = trained.results(), outputs_of(trained)
    outputs, references = ([record[key] for record in records] for key in ("output", "references"))
    streams = list(itertools.zip_longest(*references))
    assert results["test/decoded"] == results["test/inputs"] == len({record["input"] for record in records})
    assert sum(map(len, references)) == results["data/test_rows"] > len(records)
    assert results["test/exact"] == np.mean([text in own for text, own in zip(outputs, references, strict=True)]) > 0.3
    assert results["test/bleu"] == sacrebleu.corpus_bleu(outputs, streams).score
    assert results["test/chrf"] == sacrebleu.corpus_chrf(outputs, streams).score
    assert results["signature/bleu_lowercase"].startswith("nrefs:var|case:lc|eff:no|tok:13a")
    assert results["test/tokens"] == sum(len(text) + 1 for own in references for text in own)
    assert results["test/ratio"] == sum(map(len, outputs)) / sum(len(own[0]) for own in references)
    assert (results["test/most"], results["direction/most"], results["monitor/mode"]) == (2, "max", "max")
    assert not (trained.path / "samples.csv").exists()


def test_predict_answers_a_prompt_a_file_and_a_list(trained, tmp_path):
    records, model = outputs_of(trained), runner.load(trained.path)
    inputs, outputs = ([record[key] for record in records] for key in ("input", "output"))
    assert model.predict(inputs) == outputs
    assert succeed("predict", trained.path, "--prompt", inputs[0]).out == f"{outputs[0]}\n"
    (tmp_path / "new.csv").write_text("\n".join(["question", *inputs]))
    succeed("predict", trained.path, tmp_path / "new.csv", "--max-length", 1, "--out", tmp_path / "out.csv")
    assert [row["prediction"] for row in read_csv(tmp_path / "out.csv")] == [text[:1] for text in outputs]

    same, before = [inputs[0]] * 20, torch.get_rng_state()
    drawn = model.predict(same, temperature=3)
    assert len(set(drawn)) > 1 and drawn == model.predict(same, temperature=3) != model.predict(
        same, temperature=3, seed=1
    )
    assert model.predict(inputs, temperature=3, top_p=1e-6) == outputs and torch.equal(before, torch.get_rng_state())
    assert "Beams cannot apply" in refuse("predict", trained.path, "--prompt", "a", "--beams", 2, "--top-p", 0.5)


def test_generate_rows_takes_the_same_inputs_for_every_model(pairs, trained, tmp_path):
    common = seq2seq(pairs, *TINY, "trainer.max_epochs=0", "generate.rows=4")
    one, other = train(tmp_path / "one", *common), train(tmp_path / "other", *common, "seed=1", "model=lstm")
    assert [record["id"] for record in outputs_of(one)] == [record["id"] for record in outputs_of(other)]
    assert (one.results()["test/decoded"], one.results()["test/inputs"]) == (4, trained.results()["test/inputs"])
    assert one.results()["test/hit_limit"] == np.mean([record["hit_limit"] for record in outputs_of(one)]) > 0
    none = train(tmp_path / "none", *common, "generate.rows=0")
    assert "test/bleu" not in none.results() and none.results()["test/loss"] == one.results()["test/loss"]


def test_settings_that_cannot_apply_are_refused(pairs, reviews, tmp_path):
    out = f"hydra.run.dir={tmp_path}"
    assert "generate.beams cannot apply" in refuse(*table(reviews), *TINY, "generate.beams=2", out)
    for change, expected in {
        "padding=packed": "cannot take packed rows",
        "model.pooling=mean": "model.pooling cannot apply",
        "generate.metrics.bleu=own_metrics.length_ratio": "Choose another name",
        "generate.metrics.odd=own_metrics.no_references": "def odd(outputs, references)",
        "generate.rows=0 monitor.metric=val/bleu": "monitor.metric",
    }.items():
        assert expected in refuse(*seq2seq(pairs, *TINY, *change.split()), out)


def test_an_input_is_cut_and_an_answer_never(pairs):
    with prepare(
        *seq2seq(pairs, *TINY, "padding=fixed", "padding.max_length=6", "padding.batch_tokens=12")
    ) as prepared:
        corpus, field = prepared.corpus, prepared.encoding.target
        assert max(map(len, corpus.train["answer"].to_pylist())) == 5 and corpus.dropped["answer_too_long"] > 0
        batches = list(prepared.test.batches())
        assert {batch.fields["question"].values.shape[1] for batch in batches} == {6}
        for batch in batches:
            expected = corpus.test["answer"][int(batch.rows[0])].as_py() + "</s>"
            assert field.decode(batch.target.values[batch.target.mask].tolist()) == expected


@pytest.mark.parametrize("buckets", [None, 8])
def test_buckets_and_the_budget_go_by_both_lengths(buckets):
    lengths = np.random.default_rng(0).integers(1, 100, (4000, 2))
    padding = Bucketed(batch_tokens=2000, buckets=buckets).for_fields({"in": None, "out": None}, plans_answer=True)
    batches = [step[0] for step in plan_steps(padding, lengths, 1, np.random.default_rng(0))]
    assert max(batch.positions for batch in batches) <= 2000
    assert lengths.sum() / sum(batch.positions for batch in batches) > 0.87  # by their sum, it is about 0.65


def test_a_single_limit_is_the_clips_and_not_the_answers():
    padding = Fixed(max_length="2s").for_fields({"clip": 100.0, "text": None}, plans_answer=True)
    assert padding.widths(padding.kept(np.array([[50, 300]]))).tolist() == [[200, 300]]


@pytest.mark.parametrize("name", ["gru", "lstm", "transformer"])
def test_a_built_in_decoder_writes_with_its_cache_what_it_would_without(pairs, name):
    with prepare(*seq2seq(pairs, *TINY, f"model={name}", "model.layers=2", "padding.side=left")) as prepared:
        task, rows = prepared.experiment.make_task(prepared.encoding), prepared.corpus.test.slice(0, 6)
        model = prepared.experiment.make_model(prepared.sizes(task)).eval()
        greedy, beams = Search(8, [3]), Search(8, [3], beams=3)
        together = [task.write(model, rows, prepared.eval_padding, settings) for settings in (greedy, beams)]
        for place in range(len(rows)):
            row = rows.slice(place, 1)
            assert task.write(model, row, prepared.eval_padding, beams)[0] == together[1][place]
            batch, ids = next(HeldOut.of(row, prepared.encoding, prepared.eval_padding).batches()).tensors(), []
            while len(ids) < 8 and 3 not in ids:
                batch.target.values = torch.tensor([[*ids, 0]])
                ids.append(int(model(batch)[0, -1].argmax()))
            assert together[0][place].text == task.target.decode([token for token in ids if token != 3])


def test_enough_beams_find_the_best_of_all_answers():
    chances = torch.randn(5, 3, 3, generator=torch.Generator().manual_seed(1)).log_softmax(-1)  # row, last, next
    answers = [ids for size in (1, 2, 3) for ids in itertools.product(range(3), repeat=size) if 0 not in ids[:-1]]
    answers = [ids for ids in answers if ids[-1] == 0 or len(ids) == 3]
    best = [list(max(answers, key=lambda ids: float(own[[1, *ids[:-1]], list(ids)].mean()))) for own in chances]

    def step(tokens, state):
        return state[0][torch.arange(len(tokens)), tokens[:, -1]], state

    assert search(step, torch.ones(5, 1, dtype=torch.long), [chances], Search(3, [0], beams=15)) == best


@pytest.fixture(scope="module", params=["t5", "bart", "gpt2"])
def checkpoint(request, tmp_path_factory):
    """A random network whose generation_config asks for sampling and penalties, as published ones do."""
    folder, family = tmp_path_factory.mktemp(request.param), request.param
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<s>", "<unk>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    frame = {"t5": "$A </s>", "bart": "<s> $A </s>", "gpt2": "$A"}[family]
    backend.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=[("</s>", 1), ("<s>", 2)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(folder)
    ids = {"vocab_size": len(vocabulary), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    torch.manual_seed(0)
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 4.0}
        network = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**ids, **sizes, decoder_start_token_id=0)
        )
    elif family == "bart":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
        config = transformers.BartConfig(**ids, **sizes, d_model=16, decoder_start_token_id=1, init_std=0.5)
        config.forced_eos_token_id = None
        network = transformers.BartForConditionalGeneration(config)
    else:
        config = transformers.GPT2Config(**ids, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5)
        network = transformers.GPT2LMHeadModel(config)
    network.generation_config.update(do_sample=True, temperature=5.0, no_repeat_ngram_size=1, forced_eos_token_id=None)
    network.save_pretrained(folder)
    return folder


def test_batched_outputs_equal_those_of_transformers_one_row_at_a_time(pairs, checkpoint, tmp_path):
    settings = ["model=pretrained", f"model.name={checkpoint}", "trainer.max_epochs=1", "optim.lr=1e-3"]
    folder = train(tmp_path / "run", *seq2seq(pairs, *settings, "padding.side=left"))
    succeed("export", folder.path, "--out", tmp_path / "export")
    has_decoder = transformers.AutoConfig.from_pretrained(checkpoint).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if has_decoder else transformers.AutoModelForCausalLM
    network = auto.from_pretrained(tmp_path / "export")
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(tmp_path / "export"), outputs_of(folder)

    def alone(text, beams):
        turns = [{"role": "user", "content": text}]
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        inputs = (
            tokenizer(text, return_tensors="pt") if has_decoder else tokenizer.apply_chat_template(turns, **options)
        )
        ids = inputs["input_ids"]
        plain = {"do_sample": False, "no_repeat_ngram_size": 0, "num_beams": beams, "max_new_tokens": 12}
        new = network.generate(ids, attention_mask=torch.ones_like(ids), **plain)[
            0, 1 if has_decoder else ids.shape[1] :
        ]
        return tokenizer.decode(new[new != 1], skip_special_tokens=has_decoder)

    inputs, outputs = ([record[key] for record in records] for key in ("input", "output"))
    assert outputs == [alone(text, 1) for text in inputs] and len(set(outputs)) > 1
    assert runner.load(folder.path).predict(inputs[:5], beams=3) == [alone(text, 3) for text in inputs[:5]]
    if has_decoder:
        total = count = 0
        for text, reference in ((record["input"], text) for record in records for text in record["references"]):
            ids, labels = (torch.tensor([tokenizer(each)["input_ids"]]) for each in (text, reference))
            total, count = total + network(ids, labels=labels).loss.item() * labels.numel(), count + labels.numel()
        assert folder.results()["test/tokens"] == count
        assert folder.results()["test/loss"] == pytest.approx(total / count, rel=1e-4)


@pytest.mark.slow
def test_a_runs_model_is_trained_on_without_the_checkpoint_that_it_began_with(pairs, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint, tmp_path / "base")
    common = seq2seq(pairs, "model=pretrained", "trainer.max_epochs=0", "generate.rows=2")
    first = train(tmp_path / "first", *common, f"model.name={base}")
    shutil.rmtree(base)
    second = train(tmp_path / "second", *common, f"model.name={first.model_dir}")
    assert second.results()["test/loss"] == first.results()["test/loss"] and outputs_of(second) == outputs_of(first)


def test_a_language_model_continues_a_prompt(tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"{number} is abcdef\n" for number in range(100)))
    settings = ["tokenizer=char", "model=gru", "model.hidden=24", "model.dropout=0", "optim.lr=0.03"]
    data = ["data=table", f"data.path={tmp_path / 'lines.txt'}", "data.text=0", "data.task=language_model"]
    folder = train(tmp_path / "run", *data, *TINY, *settings, "trainer.max_epochs=5", "padding.batch_size=8")
    assert succeed("predict", folder.path, "--prompt", "7 is ab").out == "cdef\n"
    model = runner.load(folder.path)
    assert model.predict(["12 is abcd", "7 is a", "345 is"], beams=2) == ["ef", "bcdef", " abcdef"]
    assert set(model.predict(["7 is ab"])[0]) == {"loss", "tokens"}


def test_a_stopped_run_resumes_and_ranks_decode_each_input_once(pairs, tmp_path, monkeypatch):
    settings = seq2seq(pairs, *TINY, "trainer.max_epochs=2", "padding.batch_size=32", "refresh.workers=0")
    settings += ["refresh.transforms=[runner.data.transforms.text.token_dropout]"]
    settings += ["refresh.batch_transforms=[own_batch_code.send_signal]"]
    whole = train(tmp_path / "whole", *settings)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "15 1 2")
        assert run(*settings, f"hydra.run.dir={tmp_path / 'stopped'}").code == 143
    succeed("resume", tmp_path / "stopped")
    assert_same_run(RunFolder(tmp_path / "stopped"), whole)

    outcomes = as_ranks(
        2, *settings, "padding.batch_size=4", "trainer.max_steps=3", f"hydra.run.dir={tmp_path / 'two'}"
    )
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes[0].err
    records = outputs_of(RunFolder(tmp_path / "two"))
    inputs = [record["input"] for record in outputs_of(whole)]
    assert [record["output"] for record in records] == runner.load(tmp_path / "two").predict(inputs)


def test_a_built_in_model_writes_from_clips(tmp_path):
    path = write_table(tmp_path / "clips.tsv", write_clips(tmp_path, 30))
    data = ["data=seq2seq", f"data.path={path}", "data.audio=path", "data.target=sentence"]
    folder = train(tmp_path / "run", *data, *TINY, *QUIET, "trainer.max_epochs=1")
    records = outputs_of(folder)
    assert folder.results()["monitor"] == "val/wer" and folder.results()["test/wer"] > 0
    assert runner.load(folder.path).predict([record["input"] for record in records]) == [
        record["output"] for record in records
    ]


def test_whisper_is_told_its_language_and_task_once(tmp_path):
    path, name = write_table(tmp_path / "clips.tsv", write_clips(tmp_path, 10)), hub_model("openai/whisper-tiny")
    settings = ["data=audio", f"data.path={path}", "data.task=seq2seq", "model=pretrained", f"model.name={name}"]
    with prepare(*settings, "model.language=tr", "model.task=translate", "logger=none") as prepared:
        encoding, row = prepared.encoding, prepared.corpus.train.slice(0, 1)
        ids = [*encoding.target.start_ids, *encoding.encode(row).target.tokens.flat().tolist()]
        start = "<|startoftranscript|><|tr|><|translate|><|notimestamps|>"
        assert encoding.tokenizer.decode(ids) == f"{start} {row['sentence'][0].as_py()}<|endoftext|>"


@pytest.mark.slow
def test_whisper_gives_the_transcripts_and_the_loss_of_transformers(real_data, tmp_path):
    name, source = hub_model("openai/whisper-tiny"), real_data / "common_voice" / "en"
    with open(source / "validated.tsv", newline="", encoding="utf-8") as file:
        rows = [{key: row[key] for key in ("path", "sentence")} for row in csv.DictReader(file, delimiter="\t")]
    data = ["data=seq2seq", "data.audio=path", "data.target=sentence", f"data.clips={source / 'clips'}"]
    data += [f"data.path={write_table(tmp_path / 'a.tsv', rows[:1])}", "data.val_size=0"]
    data += [f"data.test_path={write_table(tmp_path / 'b.tsv', rows[1:3])}"]
    settings = [*data, "model=pretrained", f"model.name={name}", "trainer.max_epochs=0", *QUIET[:2]]
    assert "model.language=en" in refuse(*settings, f"hydra.run.dir={tmp_path / 'refused'}")
    folder = train(tmp_path / "run", *settings, "model.language=en")

    network = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name, language="en", task="transcribe")
    total = count = 0
    for record in outputs_of(folder):
        features = processor(Clip.of(record["input"]).samples(16_000), sampling_rate=16_000, return_tensors="pt")
        with torch.no_grad():
            encoded = network.get_encoder()(**features)
            written = network.generate(encoder_outputs=encoded, language="en", task="transcribe")
            ids = torch.tensor([processor.tokenizer(" " + record["references"][0])["input_ids"]])
            logits = network(encoder_outputs=encoded, decoder_input_ids=ids[:, :-1]).logits
        assert record["output"] == processor.decode(written[0], skip_special_tokens=True).strip()
        assert processor.decode(ids[0, :4]) == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
        total += float(torch.nn.functional.cross_entropy(logits[0, 3:], ids[0, 4:], reduction="sum"))
        count += ids.shape[1] - 4
    assert folder.results()["test/loss"] == pytest.approx(total / count, rel=1e-4)
