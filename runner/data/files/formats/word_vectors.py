"""Reads word vectors in the text format of GloVe, fastText and word2vec: a word and its numbers on each line."""

import io
from collections.abc import Collection, Iterator

from runner.console import notice
from runner.data.files.decoding import first_encoding
from runner.data.files.locate.listing import zip_members
from runner.data.files.open import DataFile
from runner.data.files.request import ReadOptions, Request
from runner.errors import UsageError


def read_word_vectors(file: DataFile, words: Collection[str], width: int) -> dict[str, list[float]]:
    """Give the first vector of each of these words. Of several files in a zip, the one of this width is read."""
    widths = {member: _width(member) for member in zip_members(file) or [file]}
    fitting = [member for member, found in widths.items() if found == width]
    if not any(widths.values()):
        raise UsageError(f"model.vectors: {file} holds no lines of a word and its numbers. Use the text format.")
    if not fitting:
        found = sorted(set(filter(None, widths.values())))
        shown = " or ".join(map(str, found))
        raise UsageError(f"{file} has vectors of {shown} numbers, not {width}. Set model.embedding={found[0]}.")
    if len(fitting) > 1:
        raise UsageError(f"model.vectors: {file} holds {len(fitting)} files of that width. Unpack it, and name one.")
    if len(widths) > 1:
        notice(f"Word vectors are read from {fitting[0]}.")

    vectors: dict[str, list[float]] = {}
    for number, word, rest in _entries(fitting[0]):
        if word not in words or word in vectors:
            continue
        numbers = rest.split()
        if len(numbers) > width:  # a GloVe "word" with spaces in it
            continue
        if len(numbers) < width or not all(map(_is_float, numbers)):
            raise UsageError(f"{fitting[0]}, line {number}: expected a word and {width} numbers. Use the text format.")
        vectors[word] = [float(value) for value in numbers]
    return vectors


def _width(file: DataFile) -> int:
    """Count the numbers after the first word; 0 if the file does not start like a file of vectors."""
    _, _, rest = next(_entries(file), (0, "", ""))
    return len(rest.split()) if all(map(_is_float, rest.split())) else 0


def _entries(file: DataFile) -> Iterator[tuple[int, str, str]]:
    """Give each line's number, its word and the rest, without the `count width` line that can stand first."""
    request = Request(file, None, ReadOptions())
    try:
        encoding = first_encoding(request)
    except UsageError:  # not text, which its entries then show
        encoding = None
    # Published files are UTF-8 with some words cut in the middle of a character, which makes them look like
    # Windows-1252. Those words are in no vocabulary.
    if encoding in (None, "cp1252"):
        encoding = "utf-8"
    with request.open() as stream, io.TextIOWrapper(stream, encoding, errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            word, _, rest = line.strip("\r\n\ufeff").replace("\t", " ").partition(" ")
            if rest and not (number == 1 and word.isdigit() and rest.strip().isdigit()):
                yield number, word, rest


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
