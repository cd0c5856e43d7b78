"""Which pretrained checkpoint a model starts from, and what its config allows."""

import json
import re
from dataclasses import dataclass
from typing import Any

from runner.data.pretrained import load_pretrained
from runner.errors import UsageError, require
from runner.models.sizes import Sizes

CONFIG_FOLDER = "pretrained"  # inside a run's model/
_KERNEL_SETTING = re.compile(r'(attn|experts)_implementation(_internal)?": (?!null)')  # we never save one
_DROPOUT_SETTING = re.compile(r"dropout|pdrop")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id or a folder
    revision: str | None = None
    dropout: float | None = None  # None: the checkpoint's own rates
    dtype: str = "float32"  # of the network's weights
    layerdrop: bool = False  # `dropout` is also the rate at which whole layers are skipped

    def config(self, sizes: Sizes) -> Any:
        """Load the network's config. A trained model has its own copy, so that it needs no download."""
        if sizes.saved is not None:
            file = sizes.saved / CONFIG_FOLDER / "config.json"
            config = load_pretrained("AutoConfig", str(file.parent))
            require(
                not _KERNEL_SETTING.search(json.dumps(json.loads(file.read_bytes()))),
                f"{file} picks an attention or experts implementation, which can be code from the hub. "
                "Remove that key.",
            )
            return config
        config = load_pretrained("AutoConfig", self.name, revision=self.revision)
        if self.dropout is not None:
            skips_layers = self.layerdrop or self.dropout == 0  # no dropout means none of any kind
            for part in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
                for setting, value in part.to_dict().items():
                    is_rate = skips_layers if "layerdrop" in setting else _DROPOUT_SETTING.search(setting)
                    if is_rate and type(value) in (int, float):
                        setattr(part, setting, float(self.dropout))
        return config


def position_limit(network: Any) -> int | None:
    """Return the most tokens that a text network takes, or None where its positions are relative."""
    longest: int = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 0
    if longest <= 0:  # XLNet says -1
        return None
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    pad_id = getattr(table, "padding_idx", None)
    return longest if pad_id is None else longest - pad_id - 1  # RoBERTa and its kin count from after the pad id


def check_text_fits(network: Any, sizes: Sizes, name: str) -> None:
    """Refuse a length limit or a tokenizer that the network's tables are too small for."""
    if (longest := position_limit(network)) is not None:
        require(
            sizes.max_length is not None and sizes.max_length <= longest,
            f"{name} takes at most {longest} tokens. Set padding.max_length to that or less.",
        )
    tokenizer, rows = sizes.encoding.tokenizer, network.config.get_text_config().vocab_size
    if tokenizer.size <= rows:
        return
    # Gemma 3's tokenizer ends in a special token for images, which its text models have no embedding for.
    require(
        set(range(rows, tokenizer.size)) <= getattr(tokenizer, "added_ids", set()),
        f"The tokenizer has more tokens than {name}'s {rows}. Leave tokenizer.name as it is.",
    )

    def refuse_missing_tokens(module: Any, inputs: tuple[Any, ...]) -> None:
        if (highest := int(inputs[0].max())) >= rows:
            raise UsageError(
                f"A text contains {tokenizer.decode([highest])}, a special token that {name} has no embedding for. "
                "Remove it from the data."
            )

    network.get_input_embeddings().register_forward_pre_hook(refuse_missing_tokens)
