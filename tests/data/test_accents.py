import unicodedata

import pyarrow as pa
import pytest

from runner.data.tokenizers.cutting import normalized


@pytest.mark.parametrize("form", ["NFC", "NFKC"])
@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_every_character_is_composed_as_python_composes_it(form, kind):
    apart = [unicodedata.normalize("NFD", chr(code)) for code in range(0xD800) if unicodedata.decomposition(chr(code))]
    texts = ["left out", "plain", None, "", unicodedata.normalize("NFD", "한국어"), *apart]
    expected = [text and unicodedata.normalize(form, text) for text in texts[1:]]
    array = pa.array(texts, kind)[1:]
    for given in (array, pa.chunked_array([array[:1], array[1:2], array[2:2], array[2:]])):
        found = normalized(given, form)
        assert found.to_pylist() == expected and found.type == kind and type(found) is type(given)
