"""Remote sources, against a server on loopback that misbehaves, and that also stands in for the hub."""

import gzip
import io
import itertools
import json
import os
import subprocess
import sys
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from server_support import PLAIN, ROWS, remote
from stream_support import lines, run, texts, walk
from support import HELPERS

from runner.data.files import decoding
from runner.data.files.locate.paths import find_tables, find_texts
from runner.errors import RunError, UsageError


def encoded(form, rows):
    if form == "parquet":
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"text": rows}), sink, row_group_size=200)
        return sink.getvalue().to_pybytes()
    if form == "jsonl.gz":
        return gzip.compress("".join(json.dumps({"text": row}) + "\n" for row in rows).encode())
    return "".join(f"{row}\n" for row in rows).encode()


@pytest.mark.parametrize(
    ("form", "style"),
    [("txt", "ranges"), ("txt", "whole"), ("txt", "chunked"), ("jsonl.gz", "ranges"), ("parquet", "ranges")],
)
@pytest.mark.usefixtures("streamed")
def test_no_row_is_lost_or_repeated(server, waits, monkeypatch, form, style):
    monkeypatch.setattr("runner.data.files.open.BUFFER_BYTES", 2048)
    monkeypatch.setattr("runner.data.files.request.START_BYTES", 2048)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2048)
    server.files = {f"/part-0{shard}.{form}": encoded(form, ROWS[shard::3]) for shard in range(3)}
    server.style, server.faults = style, itertools.cycle(["drop", 429, "drop", 503, "hang up", None])
    corpus = remote(f"{server.url}/part-{{00..02}}.{form}")
    steps = list(walk(corpus))
    assert sorted(texts(window for _, window in steps)) == sorted(ROWS)
    assert corpus.window(steps[4][0]) == steps[4][1]
    assert len(waits) > 15


@pytest.mark.parametrize("fault", [503, "hang up", 404])
@pytest.mark.usefixtures("streamed")
def test_a_lasting_fault_stops_the_run_and_the_same_request_works_later(server, waits, fault):
    corpus = remote(f"{server.url}/a.txt", retries=5)
    server.faults = itertools.chain(["drop"], itertools.repeat(fault))
    with pytest.raises(RunError, match="Source text: cannot read"):
        run(corpus)
    assert waits == {503: [1, 7, 7, 8, 16], "hang up": [1, 2, 4, 8, 16], 404: [1]}[fault]
    server.faults = iter(())
    assert texts(run(corpus)) == ROWS


def test_a_file_replaced_between_two_connections_is_noticed(server, waits):
    def faults():
        yield "drop"
        server.files["/a.txt"] = PLAIN * 2

    server.faults = faults()
    with pytest.raises(UsageError, match="has changed"):
        remote(f"{server.url}/a.txt")


def test_urls_that_cannot_be_trusted_are_refused(server):
    with pytest.raises(UsageError, match="HTTP 404.*data.path"):
        remote(f"{server.url}/b.txt")
    for url in f"{server.url}/a.txt?token=hunter2", server.url.replace("//", "//me:hunter2@"):
        with pytest.raises(UsageError, match="netrc") as refusal:
            remote(url)
        assert "hunter2" not in str(refusal.value)
    server.style = "unsized"
    with pytest.raises(UsageError, match="would look like its end"):
        remote(f"{server.url}/a.txt")


def test_a_hub_id_is_read_at_its_commit_with_the_token(server, tmp_path):
    commit, repo = "c" * 40, "owner/corpus"
    splits = "[{split: train, path: a.txt}, {split: validation, path: b.txt}]"
    card = f"---\nconfigs:\n- config_name: en\n  data_files: {splits}\n---\n"
    files = {"README.md": card.encode(), "a.txt": PLAIN, "b.txt": encoded("txt", lines("b", 30))}
    tree = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files.items()]
    info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    answers = {"": info, f"/revision/{commit}": info, f"/tree/{commit}": tree, f"/paths-info/{commit}": tree}
    server.files = {f"/api/datasets/{repo}{route}": json.dumps(answer).encode() for route, answer in answers.items()}
    for revision in "main", commit:
        server.files |= {f"/datasets/{repo}/resolve/{revision}/{name}": body for name, body in files.items()}
    # The hub's client reads its address once, at import. Its metadata service has another address, so it is off.
    code = f"""if True:
        import datasets
        datasets.config.USE_PARQUET_EXPORT = False
        import sys; sys.path.append({str(HELPERS)!r})
        from source_support import run_context
        from runner.data.parsers.text import Text
        corpus = Text(context=run_context(), name="text", path="{repo}", subset="en").open()
        print(corpus.origin, corpus.epoch_rows, len(corpus.val), len(corpus.test))"""
    hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_made_up", "HF_HUB_OFFLINE": "0"}
    hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | hub, capture_output=True, text=True)
    assert done.stdout == "hub 1350 30 150\n", done.stderr
    assert server.logins[f"/datasets/{repo}/resolve/{commit}/a.txt"] == "Bearer hf_made_up"
    assert "hf_made_up" not in done.stderr


@pytest.mark.parametrize("find", [find_tables, find_texts])
def test_a_url_may_go_on_inside_a_zip(server, find):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in "raw/train.csv", "raw/test.csv", "clean/train.csv":
            archive.writestr(name, name)
    server.files |= {"/set.zip": packed.getvalue(), "/set.zip/content": b"served"}

    def contents(rest):
        found = []
        for file in find(f"{server.url}/set.zip/{rest}", "data.path").files:
            with file.open() as stream:
                found.append(stream.read().decode())
        return sorted(found)

    assert contents("raw") == ["raw/test.csv", "raw/train.csv"]
    assert contents("clean/train.csv?download=1") == ["clean/train.csv"]
    assert contents("content") == ["served"]
    with pytest.raises(UsageError, match="has no 'rw'"):
        contents("rw")


def test_an_absurd_range_of_urls_is_refused(server):
    with pytest.raises(UsageError, match="more than 100,000 files"):
        find_texts(server.url + "/part-{0..999999999999}.gz", "data.path")
