"""The special tokens and type ids that a tokenizer puts around a pair of texts."""

from dataclasses import dataclass

from runner.data.tokenizers.base import Tokenizer
from runner.data.tokenizers.subwords import Pretrained


@dataclass(frozen=True)
class PairTemplate:
    before: list[int]
    between: list[int]
    after: list[int]
    types: list[int] | None  # of the special tokens and of each text, in order; None where the model takes none


def pair_template(tokenizer: Tokenizer) -> PairTemplate:
    """Read a pretrained tokenizer's template off an example. Any other tokenizer's end token separates the texts."""
    if not isinstance(tokenizer, Pretrained):
        before, after = tokenizer.frame()
        types = [0] * (len(before) + 2) + [1] * (1 + len(after))
        return PairTemplate(before, [tokenizer.end_id], after, types)
    example = tokenizer.loaded("a", "b")
    owners, ids = example.sequence_ids(), example["input_ids"]
    first, second = owners.index(0), owners.index(1)
    first_end, second_end = first + owners.count(0), second + owners.count(1)
    of_tokens = example.get("token_type_ids")
    return PairTemplate(
        ids[:first],
        ids[first_end:second],
        ids[second_end:],
        of_tokens and [*of_tokens[: first + 1], *of_tokens[first_end : second + 1], *of_tokens[second_end:]],
    )


def closing_types(tokenizer: Tokenizer) -> list[int]:
    """Return the type ids of the special tokens after a single text. They are 0 but for a few, such as XLNet's."""
    if not isinstance(tokenizer, Pretrained):
        return []
    types: list[int] = tokenizer.loaded("a").get("token_type_ids", [])
    return types[len(types) - len(tokenizer.frame()[1]) :]
