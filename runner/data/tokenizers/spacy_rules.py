"""What runs in spaCy's worker processes."""

import itertools
from functools import cache
from typing import Any

import numpy as np

from runner.data.tokenizers.word_cache import spaces_between_words
from runner.errors import UsageError, import_extra

TOKEN_END = b"\xff"  # never in UTF-8


@cache
def _rules(language: str) -> Any:
    try:
        pipeline = import_extra("spacy", "spacy").blank(language)
    except ImportError:
        raise UsageError(
            f"tokenizer.name={language}: spaCy cannot load that language. Give a code such as en."
        ) from None
    pipeline.vocab.lex_attr_getters = {}  # each new word's shape, norm and so on: half of the time, and never read
    return pipeline.tokenizer


def cut(language: str, texts: list[str]) -> list[bytes]:
    """Return the tokens of each text, each followed by TOKEN_END."""
    return [
        b"".join([word.encode() + TOKEN_END for token in document if not (word := token.text).isspace()])
        for document in map(_rules(language), texts)
    ]


def safe_cuts(language: str) -> np.ndarray | None:
    """Return the spaces that spaCy's rules never look across.

    spaCy cuts between spaces, and then matches its special cases over the whole text. In "so:) )" the match for ":))"
    spans the space and hides the one for ":)". So no cut is made where two tokens of a special case could meet.
    """
    rules, plain_class = _rules(language), import_extra("spacy.tokenizer", "spacy").Tokenizer
    if type(rules) is not plain_class:  # Chinese, Japanese, Thai and others have segmenters that look at the context
        return None
    affixes = ("prefix_search", "suffix_search", "infix_finditer", "token_match", "url_match")
    without_special_cases = plain_class(rules.vocab, **{name: getattr(rules, name) for name in affixes})
    cuts = spaces_between_words()
    for special_case in rules.rules:
        for before, after in itertools.pairwise(without_special_cases(special_case)):
            cuts[before.text.encode()[-1], after.text.encode()[0]] = False
    return cuts
