"""The tokenizer and the feature extractor of an export, set up to give a network what our own fields give it."""

import json
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from runner.console import notice
from runner.data.audio.alphabet import Alphabet
from runner.data.padding.base import NO_LIMIT
from runner.data.pretrained import transformers
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import require
from runner.inference.predictor import Predictor
from runner.models.pretrained.classifier import Classifier
from runner.models.sizes import Sizes
from runner.tasks.tagging.target import WordsField

_WORD_DELIMITER = "|"  # how the tokenizers of CTC models spell a space


def write_preprocessing(predictor: Predictor, sizes: Sizes, folder: Path) -> None:
    ours = sizes.encoding.tokenizer
    require(
        isinstance(ours, Pretrained | Alphabet),
        "This model cannot be exported: its tokenizer is one of runner's own. Train with tokenizer=pretrained.",
    )
    theirs = _text_tokenizer(predictor, ours.loaded) if isinstance(ours, Pretrained) else _ctc_tokenizer(ours, folder)
    theirs.save_pretrained(folder)
    if sizes.features:
        sizes.features.extractor.save_pretrained(folder)


def _text_tokenizer(predictor: Predictor, tokenizer: Any) -> Any:
    model: Any = predictor.model
    padding = predictor.padding
    if template := getattr(predictor.task.target, "template", None):
        tokenizer.chat_template = template
    if isinstance(model, Classifier):
        tokenizer.padding_side = model.padding_side
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.network.config.get_text_config().pad_token_id)
    if any(isinstance(field, WordsField) and field.needs_space() for field in predictor.task.encoding.inputs):
        _add_prefix_space(tokenizer)
    # Taggers and language models split a long text, so the limit that they were trained with is not theirs.
    truncates = isinstance(model, Classifier) or model.network.config.is_encoder_decoder
    if truncates and padding.truncates and padding.limits[0] < NO_LIMIT:
        tokenizer.model_max_length = int(padding.limits[0])
        side = "left" if padding.truncate == "tail" else "right"
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = side
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side  # a side is saved only if it was given
    return tokenizer


def _add_prefix_space(tokenizer: Any) -> None:
    """Have the tokenizer put a space before the first word.

    A tagger saw a space before every word. Only GPT-2's kind of tokenizer can be told to add that by itself.
    """
    rule = tokenizer.backend_tokenizer.pre_tokenizer
    if isinstance(rule, pre_tokenizers.ByteLevel):
        rule.add_prefix_space = tokenizer.add_prefix_space = tokenizer.init_kwargs["add_prefix_space"] = True
    else:
        notice("Put a space before each text, or each listed word, that you give this tagger, as it had in training.")


def _ctc_tokenizer(alphabet: Any, folder: Path) -> Any:
    tokens = [alphabet.decode([number]) for number in range(alphabet.size)]
    delimiter = _WORD_DELIMITER if _WORD_DELIMITER not in tokens else "<space>"
    file = folder / "vocab.json"
    file.write_text(json.dumps({delimiter if token == " " else token: number for number, token in enumerate(tokens)}))
    return transformers().Wav2Vec2CTCTokenizer(
        str(file),
        pad_token=tokens[alphabet.pad_id],
        unk_token=tokens[alphabet.unknown_id],
        bos_token=None,
        eos_token=None,
        word_delimiter_token=delimiter,
    )
