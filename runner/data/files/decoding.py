"""Turns a text file of any encoding into blocks of valid UTF-8."""

import codecs
from collections.abc import Iterator

from charset_normalizer import from_bytes

from runner.data.files.request import START_BYTES, Request
from runner.errors import UsageError

BLOCK_BYTES = 1 << 20
_SAMPLE_LINES = 500
# Every line end of UTF-16 or UTF-32 holds a zero byte. Offered those for other text, the library can see Chinese in it.
_WITH_ZERO_BYTES = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_WITHOUT_ZERO_BYTES = ["utf_8", "cp1252"]
_ANY_NOISE = 100.0  # the library's default refuses a column of prices such as "£5"
_NOT_ASCII = bytes(range(128, 256))


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def text_start(request: Request) -> str:
    """Give the start of the text, by which the formats know their files. Lines end in LF; the last may be cut."""
    if request.decoded_start is None:
        text = request.start.decode(first_encoding(request) or "utf-8", "replace").lstrip("\ufeff")
        request.decoded_start = text.replace("\r\n", "\n").replace("\r", "\n")
    return request.decoded_start


def utf8_blocks(request: Request) -> Iterator[bytes]:
    """Give the whole text in blocks, which end on whole characters and never between CR and LF."""
    held, started = b"", False
    for block in _recoded(request):
        if block and not started:
            block, started = block.removeprefix(codecs.BOM_UTF8), True
        block = held + block
        held = b"\r" if block.endswith(b"\r") else b""
        yield block.removesuffix(held)
    yield held


def _recoded(request: Request) -> Iterator[bytes]:
    encoding, decoder = first_encoding(request), None
    with request.open() as stream:
        block = stream.read(BLOCK_BYTES)
        while True:
            following = stream.read(BLOCK_BYTES)
            if encoding is None and not block.isascii():
                # ASCII reads the same either way, so the choice can wait for the first other byte, however late.
                encoding = request.encoding = (
                    _choose(request, block + following, len(following) < BLOCK_BYTES) or "utf-8"
                )
            if encoding:
                decoder = decoder or codecs.getincrementaldecoder(encoding)()
                try:
                    block = decoder.decode(block, final=not following).encode()
                except UnicodeError:
                    raise _undecodable(request, encoding) from None
            yield block
            if not (block := following):
                return


def first_encoding(request: Request) -> str | None:
    """Give the encoding as far as the file's start shows it: None while the text is ASCII."""
    if request.encoding is None:
        start = request.start
        request.encoding = request.options.encoding or _choose(request, start, whole=len(start) < START_BYTES)
    return request.encoding


def _choose(request: Request, data: bytes, whole: bool) -> str | None:
    """Ask charset-normalizer about the lines that are not ASCII. Unless `whole`, the data may end inside a letter."""
    if b"\0" in data:
        sample = data if whole else data[: data.rfind(b"\n") + 1] or data
        sample, candidates = sample + bytes(-len(sample) % 4), _WITH_ZERO_BYTES
    elif data.isascii():
        return None
    else:
        lines = (data if whole else data.rstrip(_NOT_ASCII)).splitlines()
        sample = b"\n".join([line for line in lines if not line.isascii()][:_SAMPLE_LINES])
        candidates = _WITHOUT_ZERO_BYTES
    if not sample:
        return None
    matches = from_bytes(sample, cp_isolation=candidates, threshold=_ANY_NOISE, preemptive_behaviour=False)
    if not matches:
        raise UsageError(
            f"{request.file} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, and not Parquet or Excel. "
            "If it is text, save it as UTF-8 or set data.encoding, such as cp1252, cp1251 or shift_jis."
        )
    # Windows-1252 reads nearly any bytes, and on a few short lines it can outscore UTF-8 that is valid.
    best = min(matches, key=lambda match: match.encoding == "cp1252")
    encoding = codecs.lookup(best.encoding).name
    if encoding != "utf-8":
        shown = "Windows-1252" if encoding == "cp1252" else encoding.upper()
        request.note(f"not UTF-8, so read as {shown}. If letters look wrong, set data.encoding.")
    return encoding


def _undecodable(request: Request, encoding: str) -> UsageError:
    line, decoder = 1, codecs.getincrementaldecoder(encoding)()
    with request.open() as stream:
        try:
            while block := stream.read(BLOCK_BYTES):
                line += count_lines(decoder.decode(block).encode())
        except UnicodeDecodeError as error:
            line += count_lines(error.object[: error.start].decode(encoding, "ignore").encode())
        except UnicodeError:
            pass
    fix = "The file is damaged, mixes encodings or has another one: save it as UTF-8, or set data.encoding."
    return request.refuse(line, f"the text is not valid {encoding}. {fix}")
