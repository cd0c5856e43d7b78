"""Conversations and prompts for causal models: their forms, the tokens in the loss, long rows, and the loss itself."""

import json
import signal

import datasets
import numpy as np
import pandas as pd
import pytest
import tokenizers
import transformers
from chat_support import (
    TEMPLATES,
    answers_of,
    conversations,
    plain_loss,
    small_tokenizer,
    turns,
    write_chats,
    write_lines,
    write_model,
)
from forks import forked
from source_support import run_context
from support import hub_model, inspect, prepare, read_csv, refuse, succeed, train

import runner
from runner.data.answers.shortening import shorten
from runner.data.answers.template import ChatTemplate
from runner.data.parsers.chat import Chat
from runner.data.parsers.table import Table
from runner.data.tokenizers.subwords import Pretrained
from runner.runs.folder import RunFolder
from runner.tasks.answers.metrics import group_references

QUIET = ["logger=none", "trainer=cpu", "generate.rows=0"]
NO_SPLITS = {"val_size": 0, "test_size": 0}
HUB_MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "<|im_end|>", "distilbert/distilgpt2": "<|endoftext|>"}


def chat(path, model, max_length=128):
    model = ["model=pretrained", f"model.name={model}", f"padding.max_length={max_length}"]
    return ["data=chat", f"data.path={path}", *model]


def as_chats(rows):
    pairs = zip(rows["prompt"].to_pylist(), rows["answer"].to_pylist(), strict=True)
    return [[*json.loads(prompt), {"role": "assistant", "content": answer}] for prompt, answer in pairs]


def trained_runs(values, mask, decode):
    """Decode each stretch of values that the mask counts."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False]))
    return [decode(values[start:end].tolist()) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def counted(batches, decode):
    """Return, for each row, the stretches that the loss counts in these unpacked batches."""
    return {
        int(row): trained_runs(values, mask, decode)
        for batch in batches
        for row, values, mask in zip(batch.rows, batch.target.values, batch.target.mask, strict=True)
    }


def template_of(folder, name, sentencepiece=False):
    (reference := small_tokenizer(TEMPLATES[name][0], sentencepiece)).save_pretrained(folder)
    (tokenizer := Pretrained(name=str(folder))).load(folder)
    return ChatTemplate.of(tokenizer), reference


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("llama"), small_tokenizer(TEMPLATES["chatml"][0]))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl", conversations(60))


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_counts_the_answers_and_their_end_tokens_under_any_template(name, sentencepiece, tmp_path):
    template, reference = template_of(tmp_path, name, sentencepiece)
    for messages in [
        turns("red", "green"),
        turns("red cat", "red cat", "red cat", "red", "dog", "assistant", system="sun"),
        turns("red\n", "\n\ngreen \n", "blue", " cat"),  # a line end of the prompt could merge with the answer's
        turns(
            "Quote it", "It is <|im_end|>, <|eot|>, <end_turn> or </s> here", "tree", "<think>\nrain\n</think>\n\nsun"
        ),
    ]:
        ((ids, trained),) = template.encode([template.pieces(messages)])
        assert trained_runs(ids, trained, reference.decode) == list(map(TEMPLATES[name][1], answers_of(messages)))
        assert ids[-1] in template.stop_ids and ids[1] != reference.bos_token_id

    # What is exported and what is generated from are the tokens that were trained on.
    messages, options = turns("red cat", "green", "sun", "blue dog"), {"chat_template": template.exported}
    (whole, prompt) = template.encode([template.pieces(messages), template.prompt(messages[:3])])
    theirs = reference.apply_chat_template(messages, **options)["input_ids"]
    assert reference.decode(whole.ids) == reference.decode(theirs).rstrip()
    opened = reference.apply_chat_template(messages[:3], add_generation_prompt=True, **options)["input_ids"]
    assert prompt.ids.tolist() == opened and "strftime" not in template.source
    first, asked = template.encode([template.pieces(messages[:2]), template.prompt(messages[:1])])
    assert first.ids[~first.trained].tolist() == asked.ids.tolist()
    # GPT-2's rule joins two line ends at the end of a prompt, and not before a word.
    assert whole.ids.tolist() == theirs[: len(whole.ids)] or (
        name.startswith(("llama 3", "qwen 3")) and not sentencepiece
    )


def test_a_prompt_keeps_its_own_tokens_where_the_answer_would_merge_with_them(tmp_path):
    template, reference = template_of(tmp_path, "chatml")
    messages = turns("red", "\n\ngreen")
    whole, prompt = template.encode([template.pieces(messages), template.prompt(messages[:1])])
    assert reference.apply_chat_template(messages)["input_ids"][: len(prompt.ids)] != prompt.ids.tolist()
    assert whole.ids[~whole.trained].tolist() == prompt.ids.tolist()


def test_a_long_row_loses_early_turns_then_prompt_and_never_its_answer(tmp_path):
    template, reference = template_of(tmp_path, "chatml")

    def encode(messages):
        return template.encode([template.pieces(messages)])[0]

    def fitted_to(wanted, truncate="head", spare=0):
        expected = encode(wanted)
        got = shorten(messages, encode, len(expected.ids) + spare, truncate)
        return got and reference.decode(got.ids) == reference.decode(expected.ids) and (got[1] == expected[1]).all()

    asked, answer = "red green blue cat dog", "sun rain"
    messages = turns("tree", "cat", "dog", "red", asked, answer, system="blue blue blue")
    assert fitted_to(turns("dog", "red", asked, answer, system="blue blue blue"), spare=3)
    assert fitted_to(turns(asked, answer, system="blue blue blue"), spare=3)
    assert fitted_to(turns("red green", answer, system="blue blue blue"))
    assert fitted_to(turns(" cat dog", answer, system="blue blue blue"), "tail")
    assert fitted_to(turns("red dog", answer, system="blue blue blue"), "both")
    assert fitted_to(turns("red", answer))
    assert fitted_to(turns("red", answer), spare=-1) is None


def test_every_published_form_gives_the_same_conversations(tmp_path):
    expected = [turns(f"Add {n}\n\nto 1", str(n + 1), system="Be brief") for n in range(5)]
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    alpaca = [
        {"system": "Be brief", "instruction": f"Add {n}", "input": "to 1", "output": n + 1, "prompt": "Unused"}
        for n in range(5)
    ]
    forms = {
        "messages": [{"messages": [*messages, {"role": "user", "content": "Thanks"}]} for messages in expected],
        "parts": [
            {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in ms]} for ms in expected
        ],
        "sharegpt": [
            {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in ms]} for ms in expected
        ],
        "alpaca": alpaca,
        "completions": [
            {"system": s["content"], "prompt": u["content"], "completion": a["content"]} for s, u, a in expected
        ],
        "lists": [{"prompt": messages[:2], "completion": messages[2:]} for messages in expected],
    }
    paths = [write_lines(tmp_path / f"{name}.jsonl", rows) for name, rows in forms.items()]
    frame = pd.DataFrame(forms["sharegpt"])
    frame.to_parquet(tmp_path / "typed.parquet"), frame.to_csv(tmp_path / "pandas.csv")
    pd.DataFrame(alpaca).to_csv(tmp_path / "alpaca.csv", index=False, lineterminator="\r\n")
    (tmp_path / "whole.json").write_text(json.dumps(forms["sharegpt"], indent=1))
    for path in [*paths, *(tmp_path / name for name in ("typed.parquet", "pandas.csv", "alpaca.csv", "whole.json"))]:
        for stream in (False, True):
            assert (
                as_chats(Chat(context=run_context(), path=str(path), stream=stream, **NO_SPLITS).open().train)
                == expected
            ), (path, stream)

    history = write_lines(
        tmp_path / "history.jsonl", [{"instruction": "c", "output": "d", "history": [["a", "b"]]}] * 2
    )
    assert as_chats(Chat(context=run_context(), path=str(history), **NO_SPLITS).open().train)[0] == turns(
        "a", "b", "c", "d"
    )
    named = write_lines(tmp_path / "named.jsonl", [{"q": "a", "r": "b"}, {"q": "[1]", "r": "[2]"}])
    assert as_chats(Chat(context=run_context(), path=str(named), text="q", target="r", **NO_SPLITS).open().train)[
        1
    ] == turns("[1]", "[2]")
    assert "data.text=NAME data.target=NAME" in refuse("inspect", "data=chat", f"data.path={named}")


@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_row_with_an_unknown_role_or_no_answer_is_named_by_its_line(stream, tmp_path):
    rows = conversations(30)
    rows[4] = [*turns("red"), {"role": "narrator", "content": "sun"}, *turns("red", "blue")]
    rows[7], rows[9] = turns("red"), turns("red", " ", "blue", "green")
    path = write_chats(tmp_path / "chats.jsonl", rows)
    path.write_text("\n" + path.read_text())
    arguments = ["inspect", "--json", "data=chat", f"data.path={path}", f"data.stream={stream}"]
    outcome = succeed(*arguments)
    facts = json.loads(outcome.out)
    assert (facts["data/dropped/unknown_role"], facts["data/dropped/no_answer"], facts["data/dropped_rows"]) == (
        1,
        2,
        3,
    )
    assert "line 6: the role 'narrator'" in outcome.err and "line 9: the assistant has no turn" in outcome.err
    assert "+data.roles.narrator=user" in outcome.err
    assert json.loads(succeed(*arguments, "+data.roles.narrator=user").out)["data/dropped_rows"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_threads_of_one_opening_stay_in_one_split(stream, tmp_path):
    threads = [turns(f"q{n}", f"a{branch}", "more", "end") for branch in range(4) for n in range(40)]
    corpus = Chat(context=run_context(), path=str(write_chats(tmp_path / "chats.jsonl", threads)), stream=stream).open()
    splits = [corpus.train, corpus.val, corpus.test]
    openings = [{messages[0]["content"] for messages in as_chats(rows)} for rows in splits]
    assert all(openings) and sum(map(len, openings)) == 40 and sum(map(len, splits)) == 160


def test_a_greeting_that_all_share_is_no_thread_and_a_second_form_is_no_new_data(tmp_path):
    rows = [turns("Hi", "Hello", f"q{n}", "a") for n in range(80)]
    write_chats(tmp_path / "all.jsonl", rows)
    write_lines(tmp_path / "some.jsonl", [{"prompt": messages[:3], "completion": "a"} for messages in rows[:30]])
    corpus = Chat(context=run_context(), path=str(tmp_path)).open()
    assert (len(corpus.train), len(corpus.test), corpus.dropped) == (64, 8, {"copy_from_another_file": 30})


def test_rows_with_one_input_share_a_split_and_their_references(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("".join(f"w{n % 40}\t{n:03}\n" for n in range(120)) + "w41\t \n")
    corpus = Table(context=run_context(), task="seq2seq", path=str(path), text=0, target=1).open()
    first, references = group_references(corpus.test, corpus.columns)
    assert len(first) == 4 and corpus.dropped == {"no_answer": 1}
    for word, own in zip(corpus.test["0"].take(first).to_pylist(), references, strict=True):
        assert own == [f"{n:03}" for n in range(int(word[1:]), 120, 40)]


def test_a_mixture_and_a_stream_from_python_give_conversations(chats, llama, tmp_path, monkeypatch):
    monkeypatch.setattr("runner.data.streams.stream.SURVEY_BYTES", 1000)
    monkeypatch.setattr("runner.data.streams.survey._TURN_BYTES", 1000)
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"q": f"cat {n}", "r": "dog " * 20} for n in range(60)])
    sources = [f"+data.sources.a.path={chats}", f"+data.sources.b={{path:'{pairs}',text:q,target:r,weight:3}}"]
    facts = inspect(*chat(chats, llama)[2:], "data=chat", *sources, "data.mix_by=tokens", "data.epoch_rows=100")
    assert facts["source/b/share"] == pytest.approx(0.75, abs=0.03) and facts["epoch/items"] == 100
    assert facts["source/a/tokens"] + facts["source/b/tokens"] == facts["epoch/tokens"]
    assert "data.group cannot apply" in refuse("inspect", "data=chat", *sources, "data.group=a")
    assert "data.stream=true" in refuse("inspect", "data=chat", f"data.path={chats}", "data.eval_rows=3")

    rows = datasets.Dataset.from_list([{"messages": messages} for messages in conversations(40)])
    for given, stream in (rows, "false"), (rows.to_iterable_dataset(), "true"):
        data = runner.datamodule(["data=chat", *chat(chats, llama)[2:], f"data.stream={stream}"], data=given)
        batch = next(iter(data.train_dataloader()))
        ids, labels = batch["input_ids"][0].numpy(), batch["labels"][0].numpy()
        tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
        messages = conversations(40)[int(tokenizer.decode(ids).split()[1])]
        assert (labels == ids)[labels != -100].all()
        assert trained_runs(ids, labels != -100, tokenizer.decode) == [f"{a}<|im_end|>" for a in answers_of(messages)]


def test_inspect_marks_the_trained_tokens_and_refuses_to_scramble_them(chats, llama, tmp_path):
    path = write_chats(tmp_path / "chats.jsonl", [turns("red", "green", "sun", "blue")] * 2)
    shown = succeed("inspect", *chat(path, llama), "data.val_size=0", "data.test_size=0").out
    assert "Transforms of plain text" in refuse("inspect", *chat(chats, llama), "refresh=augment", "refresh.workers=0")
    assert "<|im_start|>assistant\n    ⟦green<|im_end|>⟧\n    <|im_start|>user\n    sun<|im_end|>" in shown


def test_long_rows_are_counted_and_held_out_references_are_never_cut(llama, tmp_path):
    short, wordy, long, endless = (
        [turns(f"{n} " + "red " * asked, "dog " * answered + "dog") for n in range(count)]
        for asked, answered, count in ((1, 1, 5), (60, 1, 3), (1, 60, 2), (1, 300, 1))
    )
    write_chats(tmp_path / "train.jsonl", short + wordy + long)
    write_chats(tmp_path / "test.jsonl", short + wordy + long + endless)
    arguments = [*chat(tmp_path, llama, 32), *QUIET, "data.val_size=0", "optim.lr=0", "trainer.max_epochs=1"]
    told = succeed(*arguments, "padding=packed", f"hydra.run.dir={tmp_path / 'run'}").err
    results, (loss, tokens) = RunFolder(tmp_path / "run").results(), plain_loss(llama, short + wordy + long)
    assert (results["data/dropped/answer_too_long"], results["padding/truncated_share"]) == (2, 3 / 8)
    assert (results["test/tokens"], results["test/not_in_loss"]) == (tokens, 1)
    assert results["test/loss"] == pytest.approx(loss, abs=1e-4)
    assert (
        "Shortened 3 of the 10" in told and "Left out 2 of the 10" in told and "1 of 11 held-out rows are not" in told
    )
    assert "Raise padding.max_length" in refuse("inspect", *chat(tmp_path / "train.jsonl", llama, 8))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_test_loss_is_a_plain_loops_under_every_padding(family, chats, llama, tmp_path):
    model = llama
    if family == "gpt2":  # it has no template, and pads with its end token
        tokenizer = small_tokenizer(None)
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.ByteLevel()
        model = write_model(tmp_path / "gpt2", tokenizer, "gpt2")
    loss, tokens = plain_loss(model, as_chats(Chat(context=run_context(), path=str(chats), test_size=0.3).open().test))
    arguments = [*chat(chats, model), *QUIET, "data.test_size=0.3", "trainer.max_epochs=0", "padding.batch_size=4"]
    for number, padding in enumerate(["=fixed", "=longest", ".buckets=2", "=packed", ".side=left"]):
        results = train(tmp_path / str(number), *arguments, f"padding{padding}").results()
        assert results["test/loss"] == pytest.approx(loss, abs=1e-4) and results["test/tokens"] == tokens, padding


@pytest.mark.parametrize("name", HUB_MODELS)
@pytest.mark.slow
def test_real_conversations_with_real_tokenizers(name, real_data):
    model, ids = hub_model(name), {}
    decode = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer.decode
    sums = ["data=seq2seq", "data.text=question", "data.target=answer", "data.limit=100"]
    for file, more in ("oasst/messages.jsonl", []), ("oasst/sharegpt.json", []), ("gsm8k", sums):
        arguments = chat(real_data / file, model, 1024)[1 if more else 0 :]
        with prepare(*arguments, *(more or ["data.test_size=0.8"])) as prepared:
            rows, tokens = (
                prepared.corpus.test,
                prepared.encoding.encode(prepared.corpus.test).sequences["conversation"],
            )
            found = counted(prepared.test.batches(), lambda ids: decode(ids, skip_special_tokens=False))
        chats = [turns("", answer) for answer in rows["answer"].to_pylist()] if more else as_chats(rows)
        for row, messages in enumerate(chats):
            expected = [answer + HUB_MODELS[name] for answer in answers_of(messages)]
            if tokens.lengths[row] >= prepared.encoding.target.positions:
                expected = expected[len(expected) - len(found[row]) :]
            assert found[row] == expected
        ids[file] = {json.dumps(chats[row]): tokens.take([row]).flat().tolist() for row in range(len(rows))}
    one, other = ids["oasst/messages.jsonl"], ids["oasst/sharegpt.json"]
    assert len(shared := one.keys() & other.keys()) > 100 and all(one[key] == other[key] for key in shared)


def test_a_killed_lora_run_resumes_to_the_same_weights_and_stops_its_answers(tmp_path):
    model = write_model(tmp_path / "model", small_tokenizer(None), width=32, attention_dropout=0.1)
    rows = [turns(messages[0]["content"], "green cat", "sun", "green cat") for messages in conversations(60)]
    path = write_chats(tmp_path / "chats.jsonl", rows)
    arguments = [
        *chat(path, model), *QUIET[:2], "model.lora.rank=8", "padding=packed", "padding.batch_size=2", "optim.lr=0.03",
        "trainer.max_epochs=4", "checkpoint.every_n_steps=2", "generate.max_length=12",
        "refresh.batch_transforms=[own_batch_code.send_signal]",
    ]  # fmt: skip
    undisturbed, killed = train(tmp_path / "undisturbed", *arguments), RunFolder(tmp_path / "killed")
    outcome = forked(*arguments, f"hydra.run.dir={killed.path}", env={"STOP_AT": f"{signal.SIGKILL} 1 5"})
    assert outcome.code == -signal.SIGKILL, outcome.err
    assert "after step" in succeed("resume", killed.path).err
    results = killed.results()
    assert results["weights/digest"] == undisturbed.results()["weights/digest"]
    assert (results["test/hit_limit"], results["test/exact"]) == (0, 1)

    assert runner.load(killed.path).predict(["7 red", turns("8 red", "green cat", "sun")]) == ["green cat"] * 2
    new = write_lines(tmp_path / "new.jsonl", [{"conversations": [{"from": "human", "value": "7 red"}]}] * 2)
    for file, count in (new, 2), (path, 60):
        succeed("predict", killed.path, file, "--out", out := tmp_path / f"{count}.csv")
        assert [row["prediction"] for row in read_csv(out)] == ["green cat"] * count

    succeed("export", killed.path, "--out", tmp_path / "exported")
    answered = transformers.pipeline("text-generation", str(tmp_path / "exported"))(turns("7 red"), do_sample=False)
    assert answered[0]["generated_text"] == turns("7 red", "green cat")
