"""Turns a text file of any encoding into blocks of valid UTF-8."""

import codecs
from collections.abc import Iterator

from runner.data.files.request import Request
from runner.errors import UsageError

BLOCK_BYTES = 1 << 20
_SAMPLE_LINES = 500
# charset-normalizer's default of 0.2 refuses a column of prices such as "5 €", which scores 0.67. Russian or Chinese
# that is read as Windows-1252 scores 1 and more.
_MOST_NOISE = 0.9
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def text_start(request: Request) -> str:
    """Give the start of the text, by which the formats know their files. Lines end in LF; the last may be cut."""
    text = request.start.decode(first_encoding(request) or "utf-8", "replace").lstrip("\ufeff")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
                encoding = request.encoding = _detect(request, block + following)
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
        start, given = request.start, request.options.encoding
        marked = next((name for mark, name in _BOMS.items() if start.startswith(mark)), None)
        if given and marked and not codecs.lookup(given).name.startswith(marked[:6].rstrip("-")):
            raise UsageError(f"data.encoding={given}, but {request.file} is marked as {marked}. Leave the key out.")
        request.encoding = marked or given
        # The last bytes may be part of one character, which alone would not show the encoding.
        if request.encoding is None and (_is_wide(start) or not start[:-3].isascii()):
            request.encoding = _detect(request, start)
    return request.encoding


def _is_wide(data: bytes) -> bool:
    """Say whether the bytes can be UTF-16 or UTF-32, whose spaces, digits and line ends hold zero bytes."""
    return data[:4096].count(0) > len(data[:4096]) / 50


def _detect(request: Request, data: bytes) -> str:
    if wide := _is_wide(data):
        sample = data[: len(data) // 4 * 4]
    else:
        # UTF-8 with a damaged byte is refused with its line later. Read as Windows-1252, all of it would be garbled.
        text = data.decode("utf-8", "ignore")
        if len(text) - len(text.encode("ascii", "ignore")) >= len(data) - len(text.encode()):
            return "utf-8"
        sample = b"\n".join([line for line in data.splitlines() if not line.isascii()][:_SAMPLE_LINES])

    from charset_normalizer import from_bytes

    noise = _MOST_NOISE if request.format > 1 else 100.0  # a file that a run of format 1 began with is never refused
    best = from_bytes(sample, cp_isolation=_WIDE if wide else _NARROW, threshold=noise).best()
    if best is None:
        raise UsageError(
            f"{request.file} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252, and not Parquet or Excel. "
            "If it is text, save it as UTF-8 or set data.encoding, such as cp1252, cp1251 or shift_jis."
        )
    encoding = codecs.lookup(best.encoding).name
    if encoding != "utf-8":
        shown = "Windows-1252" if encoding == "cp1252" else encoding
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
