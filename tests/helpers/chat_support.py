"""Small conversations, tokenizers with the common kinds of chat template, and tiny random models."""

import json
import random

import tokenizers
import torch
import transformers

SPECIAL = ["<s>", "</s>", "<|header|>", "<|/header|>", "<|eot|>", "<|im_start|>", "<|im_end|>", "<turn>", "<end_turn>"]
STRICT = "{% if (message.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}{% endif %}"
# For each: the template, and what the loss should count of an answer.
TEMPLATES = {
    "llama 3": (
        "{{ bos_token }}Today is {{ strftime_now('%d %b %Y') }}.{% for message in messages %}<|header|>"
        "{{ message.role }}<|/header|>\n\n{{ message.content | trim }}<|eot|>{% endfor %}"
        "{% if add_generation_prompt %}<|header|>assistant<|/header|>\n\n{% endif %}",
        lambda answer: f"{answer.strip()}<|eot|>",
    ),
    "llama 2": (
        "{% for message in messages %}" + STRICT + "{% if message.role == 'user' %}"
        "{{ bos_token + '[INST] ' + message.content.strip() + ' [/INST]' }}"
        "{% else %}{{ ' ' + message.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}",
        lambda answer: f" {answer.strip()} </s>",
    ),
    "chatml": (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
        lambda answer: f"{answer}<|im_end|>",
    ),
    "chatml that marks its answers, without their end": (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}{% if message.role == 'assistant' %}"
        "{% generation %}{{ message.content }}{% endgeneration %}{% else %}{{ message.content }}{% endif %}"
        "{{ '<|im_end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
        lambda answer: f"{answer}<|im_end|>",
    ),
    "qwen 3, whose last answer alone has a block of reasoning": (
        "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
        "{% if loop.last and message.role == 'assistant' and '</think>' not in message.content %}"
        "{{ '<think>\n\n</think>\n\n' }}{% endif %}{{ message.content + '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
        lambda answer: f"{answer}<|im_end|>",
    ),
    "gemma": (
        "{{ bos_token }}{% for message in messages %}" + STRICT + "{{ '<turn>' + "
        "('model' if message.role == 'assistant' else 'user') + '\n' + message.content | trim + '<end_turn>\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}",
        lambda answer: f"{answer.strip()}<end_turn>",
    ),
    "no end token": (
        "{% for message in messages %}{{ message.role + ':\n' + message.content + '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}",
        lambda answer: f"{answer}</s>",
    ),
    "none": (None, lambda answer: f"{answer}</s>"),
}
WORDS = ["red", "green", "blue", "cat", "dog", "sun", "rain", "tree"]


def turns(*contents, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def answers_of(messages):
    return [message["content"] for message in messages if message["role"] == "assistant"]


def conversations(count, seed=0):
    """Each has one to three exchanges, and an opening of its own."""
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        turns(f"{number} {text(6)}", text(4), *(text(4) for _ in range(2 * rng.randrange(3))))
        for number in range(count)
    ]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_chats(path, chats):
    return write_lines(path, [{"messages": messages} for messages in chats])


def small_tokenizer(template, sentencepiece=False):
    """Like GPT-2's, or like Llama 2's, which puts a space before a text. Both add a start token, as Llama's do."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if sentencepiece:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="never")
        alphabet = ["\n", *map(chr, range(33, 127))]
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = tokenizers.decoders.ByteLevel(), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    texts = [*WORDS, " ".join(WORDS * 2), "user", "assistant", "model", "\n\n", "\n\n\n", ":\n\n"] * 3
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def write_model(folder, tokenizer, family="llama", positions=256, width=16, **settings):
    """A random model whose weights are large enough for its loss to depend on what it reads."""
    sizes = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    if family != "gpt2":
        sizes |= {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 2}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=positions, **sizes | ids | settings
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def plain_ids_and_labels(tokenizer, messages):
    """What a hand-written loop feeds `transformers`, for a template under which no token spans prompt and answer."""

    def ids_of(messages, opened):
        if tokenizer.chat_template:
            text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=opened)
        else:
            ends = {"assistant": tokenizer.eos_token}
            text = "".join(f"### {m['role'].title()}:\n{m['content']}{ends.get(m['role'], '')}\n\n" for m in messages)
            text += "### Assistant:\n" * opened
        return tokenizer(text if opened else text.rstrip("\n"), add_special_tokens=False).input_ids

    ids = ids_of(messages, False)
    labels = [-100] * len(ids)
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = slice(len(ids_of(messages[:place], True)), len(ids_of(messages[: place + 1], False)))
            labels[answer] = ids[answer]
    return ids, labels


@torch.no_grad()
def plain_loss(folder, chats):
    """Return the mean loss of the answers' tokens, one conversation at a time, and their number."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    total = tokens = 0
    for messages in chats:
        ids, labels = (torch.tensor([values]) for values in plain_ids_and_labels(tokenizer, messages))
        count = int((labels != -100).sum())
        total, tokens = total + float(model(input_ids=ids, labels=labels).loss) * count, tokens + count
    return total / tokens, tokens
