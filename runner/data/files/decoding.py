"""A text file of any encoding as blocks of valid UTF-8."""

import codecs
import re
from collections.abc import Iterator

from runner.data.files.request import Request
from runner.errors import UsageError

BLOCK_BYTES = 1 << 20
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c\x1d]")  # 9% of random bytes
# French, German and Nordic, Spanish, Portuguese, Italian, Danish and Norwegian, Finnish and Estonian.
_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßåé", "áéíóúñüªº", "áàâãçéêíóôõúªº", "àèéìòù", "æøåé", "äöõüšž", "µ")
_ODD_INSIDE_A_WORD = re.compile(r"[a-zà-ÿ][À-ÖØ-ÞŠŒŽŸ]|[^\W\d_][‚ƒ„†‡ˆ‰‹˜›¡-¬¯-³¶¸-¾¿×÷]+[a-zà-ÿ]|[¹³¥¾¼¯¨¸¦¤][a-z]")


def count_lines(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def utf8_blocks(request: Request) -> Iterator[bytes]:
    """Blocks end on whole characters, and never between CR and LF."""
    held, started = b"", False
    for block in _recoded(request):
        if block and not started:
            block, started = block.removeprefix(codecs.BOM_UTF8), True
        block = held + block
        held = b"\r" if block.endswith(b"\r") else b""
        yield block.removesuffix(held)
    yield held


def _recoded(request: Request) -> Iterator[bytes]:
    with request.file.open() as stream:
        block = stream.read(max(BLOCK_BYTES, 4))
        encoding = _declared(request, block)
        decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        while True:
            following = stream.read(BLOCK_BYTES)
            if decoder is None and not block.isascii():
                # ASCII reads the same either way, so the choice can wait for the first other byte, however late.
                encoding = _guess(request, block + following)
                decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = block if decoder is None else decoder.decode(block, final=not following).encode()
            except UnicodeError:
                raise _undecodable(request, str(encoding)) from None
            yield text
            if not (block := following):
                return


def _declared(request: Request, start: bytes) -> str | None:
    given = request.options.encoding
    marked = next((name for mark, name in _BOMS.items() if start.startswith(mark)), None)
    if given and marked and not codecs.lookup(given).name.startswith(marked[:6].rstrip("-")):
        raise UsageError(f"data.encoding={given}, but {request.file} is marked as {marked}. Leave the key out.")
    if marked or given:
        return marked or given
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) and max(even, odd) > len(start[:4096]) / 50:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        if re.search("[\n\r]", start[:65536].decode(encoding, "ignore")):
            request.note(f"read as {encoding}. If that is wrong, set data.encoding.")
            return encoding
    if len(_BINARY.findall(start[:4096])) > len(start[:4096]) / 20:
        raise UsageError(
            f"{request.file} is not text, Parquet or Excel. If it is text after all, set data.encoding, e.g. to utf-16."
        )
    return None


def _guess(request: Request, sample: bytes) -> str:
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < BLOCK_BYTES)
    invalid = len(text.encode("utf-8", "replace")) - len(text.encode("utf-8", "ignore"))
    if not invalid:
        return "utf-8"
    valid = len(text) - invalid - len(text.encode("ascii", "ignore"))
    # Any whole UTF-8 character is a sign of a damaged or mixed file: in Windows-1252 it would be garbled.
    if valid <= invalid / 100 and _is_western(sample):
        request.note("not UTF-8, so read as Windows-1252. If accents look wrong, set data.encoding.")
        return "cp1252"
    raise _undecodable(request, "utf-8", sample if valid < invalid else None)


def _is_western(sample: bytes) -> bool:
    """Whether the accented words could be words: other code pages give "Pøíliš" or "Ïðèâåò"."""
    try:
        words = {word.decode("cp1252") for word in set(sample.split()) if not word.isascii()}
    except UnicodeError:
        return False
    odd = sum(bool(_ODD_INSIDE_A_WORD.search(word)) or not _is_spelled_western(word) for word in words)
    return odd <= len(words) / 50


def _is_spelled_western(text: str) -> bool:
    for word in re.findall(r"[^\W\d_¹²³¼½¾]+", text.lower()):
        accents = [letter for letter in word if not letter.isascii()]
        if len(accents) == len(word) > 2 or not any(set(accents) <= set(alphabet) for alphabet in _ALPHABETS):
            return False
    return True


def _undecodable(request: Request, encoding: str, sample: bytes | None = None) -> UsageError:
    line, decoder = 1, codecs.getincrementaldecoder(encoding)()
    with request.file.open() as stream:
        try:
            while block := stream.read(BLOCK_BYTES):
                line += count_lines(decoder.decode(block).encode())
        except UnicodeDecodeError as error:
            line += count_lines(error.object[: error.start].decode(encoding, "ignore").encode())
        except UnicodeError:
            pass
    fix = "The file is damaged, mixes encodings or has another one: save it as UTF-8, or set data.encoding."
    if sample:
        from charset_normalizer import from_bytes

        likely = [match.encoding for match in from_bytes(sample[: 1 << 18])][:3]
        fix = f"Save the file as UTF-8, or set data.encoding (perhaps to {' or '.join(likely) or 'cp1252'})."
    return request.refuse(line, f"the text is not valid {encoding}. {fix}")
