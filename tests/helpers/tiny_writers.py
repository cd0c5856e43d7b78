"""Tiny random checkpoints that write from a text or a clip, each with the oddities of the published ones."""

import json

import torch
import transformers
from tiny_checkpoints import IDS, WORDS, write_checkpoint
from wav2vec_support import TINY

_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_T5 |= {"pad_token_id": 0, "eos_token_id": 3, "tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
_BOTH_SIDES = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
_GEMMA = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, **IDS}
_GEMMA |= {"num_key_value_heads": 1, "head_dim": 8, "vocab_size": len(WORDS), "initializer_range": 0.3}
FAMILIES = {
    "flan-t5": ("t5", _T5),
    "mt5": ("mt5", _T5),
    "bart": ("bart", _BOTH_SIDES | IDS | {"decoder_start_token_id": 3, "forced_eos_token_id": 3, "init_std": 0.3}),
    "t5gemma": ("t5gemma", {"encoder": _GEMMA, "decoder": _GEMMA}),
}


def write_text_to_text(folder, family):
    write_checkpoint(folder, "roberta" if family == "bart" else "t5")  # for its tokenizer
    kind, settings = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **json.loads(json.dumps(settings)))
    network = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if settings.get("tie_word_embeddings") is False:  # the config ties them all the same
        network.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(network.lm_head.weight))
    if family == "bart":  # as in bart-large-cnn
        network.generation_config.update(num_beams=4, no_repeat_ngram_size=1)
    network.save_pretrained(folder)
    return folder


def write_whisper(folder):
    """It knows only English."""
    letters = {letter: number for number, letter in enumerate(["a", "b", "c", "Ġ", "<|endoftext|>"])}
    tokenizer = transformers.WhisperTokenizer(vocab=letters, merges=[])
    tokenizer.add_tokens(["<|startoftranscript|>", "<|notimestamps|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = {"pad_token_id": 4, "bos_token_id": 4, "eos_token_id": 4, "decoder_start_token_id": 5}
    sizes = {"vocab_size": 7, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.3}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**_BOTH_SIDES, **ids, **sizes, begin_suppress_tokens=None)
    network = transformers.WhisperForConditionalGeneration(config)
    network.generation_config = transformers.GenerationConfig(**ids, no_timestamps_token_id=6, is_multilingual=False)
    network.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    return folder


def write_wav2vec2_bert(folder):
    """Like facebook/w2v-bert-2.0, it has no adapter, no head and no vocabulary."""
    torch.manual_seed(0)
    config = transformers.Wav2Vec2BertConfig(**TINY, apply_spec_augment=False, conv_depthwise_kernel_size=7)
    transformers.Wav2Vec2BertModel(config).save_pretrained(folder)
    transformers.SeamlessM4TFeatureExtractor(padding_value=1).save_pretrained(folder)
    return folder
