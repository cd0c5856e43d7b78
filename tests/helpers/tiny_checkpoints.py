"""Tiny checkpoints with random weights, and tokenizers with the template of each family."""

import tokenizers
import torch
import transformers

from runner.tasks.embedding.recipe import PLAIN, write_recipe

WORDS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "good", "bad", "a", "b", *(f"w{n}" for n in range(40))]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": None}
IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
# The templates of one text and of a pair, and whether the model takes type ids.
BERT = "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", True
ROBERTA = "<s> $A </s>", "<s> $A </s> </s> $B </s>", False
XLNET = "$A </s> <s>:2", "$A </s> $B:1 </s>:1 <s>:2", True
LLAMA = "<s> $A", "<s> $A <s> $B", False
FAMILIES = {
    "bert": (SIZES, BERT),
    "roberta": (SIZES | {"max_position_embeddings": 40}, ROBERTA),
    "mpnet": (SIZES | {"max_position_embeddings": 40}, ROBERTA),
    "deberta": (SIZES | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]}, BERT),
    "deberta-v2": (SIZES | {"pooler_hidden_size": 16, "relative_attention": True, "position_buckets": 8}, BERT),  # v3
    "modernbert": (SIZES | {"cls_token_id": 2, "sep_token_id": 3}, ROBERTA),
    "xlnet": ({"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "d_head": 8}, XLNET),
    "llama": (DECODER, LLAMA),
    "qwen3": (DECODER, ("$A", "$A $B", False)),
    "gemma3_text": (DECODER | {"pad_token_id": 0}, LLAMA),
    "t5": (
        {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
        ("$A </s>", "$A </s> $B </s>", False),
    ),
}


def write_checkpoint(folder, family="bert", auto_class="AutoModel", labels=None, **settings):
    sizes, (single, pair, has_types) = FAMILIES[family]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, [("<s>", 2), ("</s>", 3)])
    settings = {"vocab_size": len(WORDS), "initializer_range": 0.3} | IDS | sizes | settings
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        mask_token="<mask>",
        bos_token="<s>",
        eos_token="</s>",
        model_input_names=["input_ids", *["token_type_ids"] * has_types, "attention_mask"],
        **({} if settings["pad_token_id"] is None else {"pad_token": "<pad>"}),
    )
    if family == "gemma3_text":  # like the published one, it has a token more than the embedding
        tokenizer.add_tokens(["<image>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    if labels:
        settings["id2label"] = dict(enumerate(labels))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    return folder


def write_sentence_encoder(folder, family="bert", **settings):
    """A checkpoint whose files for sentence-transformers say that it pools by the mean."""
    write_checkpoint(folder, family, **settings)
    write_recipe(PLAIN, folder, SIZES["hidden_size"], 16)
    return folder


def fine_tuning(path, checkpoint, target="mood"):
    """The overrides of a few steps on the reviews."""
    data = ["data=table", f"data.path={path}", "data.text=review", f"data.target={target}", "data.limit=60"]
    model = ["model=pretrained", f"model.name={checkpoint}", "padding.max_length=16", "optim.lr=0.01"]
    return [*data, *model, "trainer.max_epochs=1", "trainer.accelerator=cpu", "logger=none"]
