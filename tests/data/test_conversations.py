"""Conversations as they are published: tool calls, reasoning, weights and ratings, from a file to a model's answer."""

import gzip
import json
import random
import re

import datasets
import pandas as pd
import pytest
import transformers
from chat_support import TEMPLATES, small_tokenizer, turns, write_lines, write_model
from source_support import run_context
from support import inspect, prepare, read_csv, refuse, succeed, train

import runner
from runner.data.answers.messages import answer_of
from runner.data.parsers.chat import Chat
from runner.runs import migrate

WHOLE = ["data.val_size=0", "data.test_size=0"]
CITIES = ["red", "green", "blue", "cat"]


def tool(name, key):
    return {"name": name, "parameters": {"type": "object", "properties": {key: {"type": "string"}}}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


def read(path, **keys):
    rows = Chat(context=run_context(), path=str(path), val_size=0, test_size=0, **keys).open().train.to_pylist()
    return [[*json.loads(row["prompt"]), answer_of(row["answer"])] for row in rows]


def trained(path, *more):
    """Return the stretches that `inspect` marks as trained on, in each row, and all that it says."""
    outcome = succeed("inspect", "--json", "--rows", "50", "data=chat", f"data.path={path}", *WHOLE, *more)
    items = json.loads(outcome.out)["items"]
    return sorted([text.strip() for text in re.findall("⟦(.*?)⟧", item, re.S)] for item in items), outcome.err


@pytest.mark.parametrize("stream", [False, True])
def test_every_form_of_tool_calls_gives_the_same_conversations(stream, tmp_path):
    expected, forms = [], {"openai": [], "legacy": [], "sharegpt": [], "objects": []}
    for name, key in ("größe", "of"), ("weather", "city"):
        own, made, given = tool(name, key), call(name, **{key: "é"}), json.dumps({key: "é"})
        listed, as_text = [{"type": "function", "function": own}], {"name": name, "arguments": given}
        asked, result, last = *turns(f"Ask {name}"), {"role": "tool", "content": "7"}, answer("It is 7.")
        expected.append([asked | {"tools": listed}, answer("Wait.", tool_calls=[made]), result, last])
        for form, called, heard, tools in (
            ("openai", {"tool_calls": [{"function": as_text}]}, result, {"tools": listed}),
            ("objects", {"tool_calls": [made]}, result, {"tools": listed}),
            ("legacy", {"function_call": as_text}, result | {"role": "function"}, {"functions": [own]}),
        ):
            forms[form].append({"messages": [asked, answer("Wait.", **called), heard, last], **tools})
        values = [asked["content"], "Wait.", json.dumps(made["function"]), "7", "It is 7."]
        roles = ["human", "gpt", "function_call", "observation", "gpt"]
        conversation = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
        forms["sharegpt"].append({"conversations": conversation, "tools": json.dumps([own])})
    for name, rows in forms.items():
        write_lines(tmp_path / f"{name}.jsonl", rows)
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in forms["openai"])
    (tmp_path / "windows.jsonl").write_bytes(text.encode("utf-16"))
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    pd.DataFrame(forms["objects"]).to_csv(tmp_path / "pandas.csv", index=False)
    pd.DataFrame(forms["objects"]).to_parquet(tmp_path / "typed.parquet")  # each object gets the other's keys, as null
    for path in tmp_path.iterdir():
        assert read(path, stream=stream) == expected, path.name


def test_the_plain_template_trains_on_calls_and_reasoning_and_not_on_results(tmp_path):
    thought = answer("It is <7>.", reasoning_content="Seven.")
    messages = [*turns("Ask"), answer(None, tool_calls=[call("f", x="<é>")]), {"role": "tool", "content": "7"}, thought]
    path = write_lines(tmp_path / "calls.jsonl", [{"messages": messages, "tools": [tool("f", "x")]}])
    called = '<tool_call>\n{"name": "f", "arguments": {"x": "<é>"}}\n</tool_call>'
    assert trained(path)[0] == [[called, "<think>\nSeven.\n</think>\n\nIt is <7>."]]
    (item,) = inspect("data=chat", f"data.path={path}", *WHOLE)["items"]
    assert json.dumps(tool("f", "x")) in item and "### Tool:\n7" in item

    model = write_model(tmp_path / "model", small_tokenizer(TEMPLATES["chatml"][0]))
    refusal = refuse("inspect", "data=chat", f"data.path={path}", *WHOLE, "model=pretrained", f"model.name={model}")
    assert "cannot write the conversation that starts with 'Ask': it leaves out the list of tools" in refusal


def test_a_shortened_conversation_keeps_its_tools(tmp_path):
    messages = [*turns("red " * 200, "green", "Ask"), answer("", tool_calls=[call("f", x="y")])]
    path = write_lines(tmp_path / "long.jsonl", [{"messages": messages, "tools": [tool("f", "x")]}])
    with prepare("data=chat", f"data.path={path}", *WHOLE, "tokenizer=char", "padding.max_length=260") as prepared:
        encoding, rows = prepared.encoding, prepared.corpus.train
        items = encoding.apply_limits(encoding.encode(rows), prepared.eval_padding)
        text = encoding.tokenizer.decode(items.sequences["conversation"].flat().tolist())
    assert text.startswith("### Tools:") and "Ask" in text and "red" not in text


GOOD, BAD = answer("good"), answer("bad")
PREFERRED = {
    "weights": {"messages": [*turns("q"), BAD | {"weight": 0}, *turns("q"), GOOD | {"weight": 1.0}]},
    "a last answer of weight 0": {"messages": [*turns("q", "good", "q"), BAD | {"weight": 0}]},
    "a flag": {"messages": [*turns("q"), BAD | {"train": False}, *turns("q", "good")]},
    "an answer beside its messages": {"messages": turns("q"), "response": "good"},
    "a solution beside a whole conversation": {"messages": turns("q", "good"), "answer": "bad"},
    "texts": {"prompt": "q", "chosen": "good", "rejected": "bad"},
    "lists": {"prompt": turns("q"), "chosen": [GOOD], "rejected": [BAD]},
    "whole": {"chosen": turns("q", "good"), "rejected": turns("q", "bad")},
    "repeated": {"prompt": "q", "messages": turns("q", "bad"), "chosen": turns("q", "good"), "rejected": []},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "good"},
        "rejected": {"from": "gpt", "value": "bad"},
    },
    "transcripts": {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
    "parts": {
        "messages": [*turns([{"type": "input_text", "text": "q"}]), answer([{"type": "text", "value": "go"}, "od"])]
    },
}


@pytest.mark.parametrize("form", PREFERRED)
def test_only_the_preferred_answer_is_trained_on(form, tmp_path):
    stretches, told = trained(write_lines(tmp_path / "rows.jsonl", [PREFERRED[form]]))
    assert stretches == [["good"]] and ("no rejected ones" in told) == ("chosen" in PREFERRED[form])


def test_a_system_column_goes_with_messages_that_were_named(tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [{"chat": turns("q", "a"), "system": "s", "chosen": "A"}] * 2)
    assert read(path, text="chat") == [turns("q", "a", system="s")] * 2


def test_an_answer_that_is_labelled_false_is_left_out(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": ("bad", "good")[n % 2], "label": n % 2 == 1} for n in range(6)]
    pd.DataFrame(rows).to_csv(tmp_path / "rated.csv")
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rated.parquet")
    for path in write_lines(tmp_path / "rated.jsonl", rows), tmp_path / "rated.csv", tmp_path / "rated.parquet":
        for keys in {}, {"stream": True}, {"text": "prompt", "target": "completion"}:
            assert read(path, **keys) == [turns(f"q{n}", "good") for n in (1, 3, 5)]
    assert len(read(tmp_path / "rated.jsonl", text="prompt", target="label")) == 6


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [*turns("q"), GOOD | {"weight": 0.5}]}, "line 1: an answer's weight is 0.5"),
        ({"messages": turns([{"type": "image_url", "image_url": "a.png"}], "a")}, "is left out: unreadable (2)"),
        ({"messages": turns("<image>", "a"), "images": ["a.png"]}, "is left out: not text (2)"),
        (
            {"messages": [*turns("q"), answer("a", tool_calls=[{"name": "f", "arguments": "{x"}])]},
            "unreadable call (2)",
        ),
        ({"question": "q", "answer": ["4", "4.0"]}, "use data=seq2seq"),
    ],
)
def test_what_cannot_be_trained_on_is_named(row, message, stream, tmp_path):
    path = write_lines(tmp_path / "rows.jsonl", [row] * 2)
    refusal = refuse("inspect", "data=chat", f"data.path={path}", f"data.stream={stream}")
    assert message in refusal and "val_size" not in refusal


def test_a_stored_model_keeps_the_rendering_that_it_was_trained_with():
    def state(number, name, **own):
        stored = {"format": number, "fields": [{"class": f"runner.data.fields.{name}", "state": own}]}
        return migrate.encoding(stored)["fields"][0]["state"]

    assert state(2, "answer.AnswerField") == state(2, "decoder.DecoderField") == {"unchecked": True}
    assert state(3, "answer.AnswerField") == {}
    assert [state(2, "tags.TagsField", labels=["O", tag])["as_classes"] for tag in ("B_X", "B-X")] == [True, False]


def test_a_model_that_is_trained_on_calls_writes_one_that_parses(tmp_path):
    def row(number, city):
        messages = [*turns(f"{number} {city}"), answer(None, tool_calls=[call("sun", x=city)])]
        return {"messages": messages, "tools": [{"name": "sun"}]}

    def parse(text):
        return json.loads(re.fullmatch(r"<tool_call>(.*)</tool_call>", text, re.S)[1])

    rng, tokenizer = random.Random(0), small_tokenizer(None)
    tokenizer.add_tokens(['{"type": "function", "function": ', '{"name": "', '", "arguments": {"x": "', "tool_call>"])
    model = write_model(tmp_path / "model", tokenizer, positions=1024, width=32, initializer_range=0.05)
    path = write_lines(tmp_path / "calls.jsonl", [row(number, rng.choice(CITIES)) for number in range(100)])
    settings = ["logger=none", "trainer=cpu", "optim.lr=0.01", "trainer.max_epochs=8", "padding.batch_size=4"]
    settings += ["model=pretrained", f"model.name={model}", "generate.max_length=30", "generate.rows=4"]
    run = train(tmp_path / "run", "data=chat", f"data.path={path}", *settings)
    assert run.results()["test/exact"] == 1

    new, expected = [row(7, city) for city in CITIES], [call("sun", x=city)["function"] for city in CITIES]
    asked = [own | {"messages": own["messages"][:1]} for own in new]
    for rows in new, asked:
        out = tmp_path / f"{len(rows[0]['messages'])}.csv"
        succeed("predict", run.path, write_lines(tmp_path / "new.jsonl", rows), "--out", out)
        assert [parse(line["prediction"]) for line in read_csv(out)] == expected
    assert list(map(parse, runner.load(run.path).predict(asked))) == expected
    assert (
        json.loads(succeed("evaluate", run.path, write_lines(tmp_path / "new.jsonl", new), "--json").out)["test/exact"]
        == 1
    )

    succeed("export", run.path, "--out", tmp_path / "exported")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    tools = [{"type": "function", "function": {"name": "sun"}}]
    for own, function in zip(asked, expected, strict=True):
        inputs = theirs.apply_chat_template(own["messages"], tools, add_generation_prompt=True, return_tensors="pt")
        written = network.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] : -1]
        assert parse(theirs.decode(written)) == function
