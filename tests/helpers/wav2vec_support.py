"""A tiny Wav2Vec2 checkpoint with a CTC head."""

import json

import torch
import transformers

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
LETTERS = ["|", "A", "B", "C", "[UNK]", "[PAD]"]  # the blank comes last, as in many fine-tuned models


def write_wav2vec2(folder, norm):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        **TINY, conv_dim=[8] * 7, num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, vocab_size=len(LETTERS),
        pad_token_id=5, feat_extract_norm=norm, do_stable_layer_norm=norm == "layer", initializer_range=0.3,
    )  # fmt: skip
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=norm == "layer").save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({each: n for n, each in enumerate(LETTERS)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json", unk_token="[UNK]", pad_token="[PAD]").save_pretrained(
        folder
    )
    return folder
