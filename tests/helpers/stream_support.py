"""What the tests of streams share: small corpora, and a walk through a corpus's windows as training makes it."""

import itertools
import json

import numpy as np
import pytest

from runner.data.corpus import WindowRequest
from runner.data.streams import mixture, stream, survey


@pytest.fixture
def streamed(monkeypatch):
    """Shrinks the bounds, so that a few kilobytes take the road of a large corpus."""
    monkeypatch.setattr(stream, "SURVEY_BYTES", 4000)
    monkeypatch.setattr(survey, "_TURN_BYTES", 1000)
    monkeypatch.setattr(mixture, "WINDOW_ROWS", 170)


def lines(name, count):
    return [f"{name} row {row}" + " word" * (row % 7) for row in range(count)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")
    return path


def count_words(rows):
    return np.array([len(text.split()) for text in rows[0].to_pylist()])


def request(seed=0, epoch=0, index=0, cursor=None, changes=None):
    return WindowRequest(seed, epoch, index, epoch, cursor, changes or {}, count_words)


def walk(corpus, epochs=1, seed=0, changes=None):
    cursor = None
    for epoch in range(epochs):
        for index in itertools.count():
            asked = request(seed, epoch, index, cursor, (changes or {}).get(epoch))
            window = corpus.window(asked)
            yield asked, window
            cursor = json.loads(json.dumps(window.cursor_after))
            if window.end == 1.0:
                break


def run(corpus, **how):
    return [window for _, window in walk(corpus, **how)]


def texts(windows):
    return [text for window in windows for text in window.rows["text"].to_pylist()]
