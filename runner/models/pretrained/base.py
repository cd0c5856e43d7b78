"""The base of every model that wraps a `transformers` network: loading, decoding, saving and export."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from runner.console import notice
from runner.data.batch import Padded
from runner.data.pretrained import load_pretrained, transformers
from runner.errors import require, some_names
from runner.models.base import Model, roll
from runner.models.parameters import matches
from runner.models.pretrained.checkpoint import CONFIG_FOLDER, Checkpoint, check_text_fits, position_limit
from runner.models.pretrained.dropout import QuickDropout
from runner.models.search import Search
from runner.models.sizes import Sizes
from runner.runs.hub_commits import commit_of

_NEW_WEIGHTS_FILE = "new_weights.json"
_GENERATION_FILE = "generation_config.json"
_COMMIT_FILE = "base_commit.txt"  # with it, model/ leaves out the weights under the adapter
_NAMES_SHOWN = 6
# DeBERTa v1's attention fills its bf16 scores with float32's lowest number.
_OVERFLOWS_IN_AUTOCAST = "transformers.models.deberta.modeling_deberta.DisentangledSelfAttention"
# What a checkpoint's generation_config says of its own tokens. Its sampling, beams and penalties are not used.
_KEPT = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "suppress_tokens", "begin_suppress_tokens")


class PretrainedModel(Model):
    """A subclass names its `auto_class`, calls `load` in its constructor, and writes `forward`."""

    auto_class: ClassVar[str]  # the class of `transformers` that loads the checkpoint, and later the export
    reads_text: ClassVar[bool] = True  # False for speech, which has no table of tokens or positions to check
    may_be_new: tuple[str, ...] = ("pooler",)  # parts of the backbone that a checkpoint need not have

    quick_dropout = False  # set by `speed_up`
    checkpoints_gradients = False  # set by `tune`
    needs_every_step = False  # of the last layer, where `speed_up` would finish only the first
    has_mean_layer = False  # the last layer is not the checkpoint's, but that of mean_layer.py

    network: Any
    checkpoint: Checkpoint
    new_weights: set[str]  # the parameters of `network`, by their names there, that the checkpoint did not supply
    base_commit: str | None = None  # the hub's commit that the other weights came from
    base_hashes: dict[str, int] = {}  # of those that lie under an adapter, which model/ leaves out; set by `tune`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_quick = self.quick_dropout and self.training and next(self.parameters()).is_cpu
        with QuickDropout() if is_quick else nullcontext():
            return super().__call__(*args, **kwargs)

    def load(self, sizes: Sizes, checkpoint: Checkpoint, config: Any = None) -> None:
        """Set `network` from the checkpoint, or as an empty one for the weights of a saved model/ to fill.

        `config` is `checkpoint.config(sizes)`, for a subclass that has to change it first.
        """
        self.checkpoint = checkpoint
        config = checkpoint.config(sizes) if config is None else config
        if self.reads_text:
            is_text = hasattr(config.get_text_config(), "vocab_size")
            require(is_text, f"model.name: {checkpoint.name} is not a text model.")
        if sizes.saved is None:
            self._load_checkpoint(sizes, config)
        else:
            self._rebuild(sizes.saved / CONFIG_FOLDER, config)
        if self.reads_text:
            check_text_fits(self.network, sizes, checkpoint.name)
        for module in self.network.modules():
            if f"{type(module).__module__}.{type(module).__name__}" == _OVERFLOWS_IN_AUTOCAST:
                module.forward = MethodType(_without_autocast, module)  # as a method, it follows a deep copy
        self.network.train()  # it is loaded in evaluation mode, and Lightning keeps the mode that it finds

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.network, "merge_and_unload")

    @property
    def unwrapped(self) -> Any:
        """The network without `peft`'s wrapper. Any adapters stay in its layers."""
        return self.network.get_base_model() if self.has_adapter else self.network

    @property
    def backbone(self) -> Any:
        """The network without its head."""
        return self.unwrapped.base_model

    @contextmanager
    def showing_states(self, look: Callable[[Tensor, Tensor | None], None]) -> Iterator[None]:
        """Hand `look` the output of the checkpoint's last encoder layer, and the attention mask, in each pass."""
        encoder, inner = self.backbone, list[Tensor]()
        encoder = getattr(encoder, "encoder", encoder) if self.network.config.is_encoder_decoder else encoder

        def show(module: nn.Module, inputs: Any, named: dict[str, Any], output: Any) -> None:
            look(inner.pop() if inner else output[0], named.get("attention_mask"))

        with ExitStack() as stack:
            stack.enter_context(encoder.register_forward_hook(show, with_kwargs=True))
            if self.has_mean_layer:
                added = encoder.encoder.layer[-1]
                stack.enter_context(added.register_forward_pre_hook(lambda _, inputs: inner.append(inputs[0])))
            stack.callback(setattr, self, "needs_every_step", False)
            self.needs_every_step = True
            yield

    def merge_adapter(self) -> None:
        """Add a LoRA adapter, if there is one, into the weights under it."""
        if not self.has_adapter:
            return
        layers = [layer.base_layer for layer in self.network.modules() if hasattr(layer, "base_layer")]
        uses: Counter[Any] = Counter(weight for _, weight in self.network.named_parameters(remove_duplicate=False))
        for layer in layers:
            # Or an adapter on the output layer would change the embedding too. Experts have no `weight`.
            if uses[getattr(layer, "weight", None)] > 1:
                layer.weight = nn.Parameter(layer.weight.detach().clone())
                self.network.config.tie_word_embeddings = False
        self.network = self.network.float().merge_and_unload()  # merging in bf16 would change the answers

    def most_positions(self, trained_width: int) -> int | None:
        return position_limit(self.network) if self.reads_text else None

    def fit_head(self, sizes: Sizes) -> str:
        """Adapt the head that was just loaded to the data, and return a sentence on it for the report, if any."""
        return ""

    def renew(self, layer: nn.Linear) -> None:
        """Start a layer of the network from random weights, and count it as new."""
        nn.init.normal_(layer.weight, std=getattr(self.network.config, "initializer_range", 0.02))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        own = set(layer.parameters())
        self.new_weights |= {name for name, parameter in self.network.named_parameters() if parameter in own}

    def save_extras(self, folder: Path) -> None:
        folder /= CONFIG_FOLDER
        self.network.config.save_pretrained(folder)
        (folder / _NEW_WEIGHTS_FILE).write_text(json.dumps(sorted(self.new_weights)))
        if self.has_adapter and self.base_commit:
            (folder / _COMMIT_FILE).write_text(self.base_commit)
        if self.network.can_generate():
            self.network.generation_config.to_json_file(folder / _GENERATION_FILE)

    def prepare_export(self, sizes: Sizes) -> None:
        """Change `network` so that it answers as this model does with no code of ours, or refuse with the reason."""

    def _from_pretrained(self, config: Any) -> tuple[Any, dict[str, Any]]:
        """Return the checkpoint's network, and what `transformers` says of the weights that it found."""
        return load_pretrained(
            self.auto_class,
            self.checkpoint.name,
            config=config,
            revision=self.base_commit or self.checkpoint.revision,
            dtype=getattr(torch, self.checkpoint.dtype),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )

    def _load_checkpoint(self, sizes: Sizes, config: Any) -> None:
        name = self.checkpoint.name
        self.base_commit = commit_of(name, self.checkpoint.revision)
        self.network, found = self._from_pretrained(config)
        self.new_weights = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        self._require_backbone(found["unexpected_keys"])
        about_head = self.fit_head(sizes)
        weights = dict(self.network.named_parameters())
        new = sum(weights[key].numel() for key in self.new_weights & weights.keys())
        loaded = sum(weight.numel() for weight in weights.values()) - new
        report = [f"Loaded {loaded:,} parameters of {type(self.network).__name__} from {sizes.earlier_run or name}."]
        report.append(f"New, and so untrained: {_layers(self.new_weights)} ({new:,})." if new else "None are new.")
        if found["unexpected_keys"]:
            report.append(f"Not used: {_layers(found['unexpected_keys'])}.")
        notice(" ".join([*report, about_head]).strip())

    def _require_backbone(self, unused: Collection[str]) -> None:
        path = next(name for name, module in self.network.named_modules() if module is self.backbone)
        prefix = path and f"{path}."
        lost = [
            key
            for key in self.new_weights
            if key.startswith(prefix) and not any(matches(part, key) for part in self.may_be_new)
        ]
        instead = f" It has these instead: {_layers(unused)}." if unused else ""
        require(
            not lost,
            f"model.name: {self.checkpoint.name} lacks weights that its config asks for, or has them in another "
            f"shape, so they would start from random values: {_layers(lost)}.{instead} Save it again with "
            "save_pretrained, from the model itself and not from a wrapper around it.",
        )

    def _rebuild(self, folder: Path, config: Any) -> None:
        library, dtype = transformers(), getattr(torch, self.checkpoint.dtype)
        if (folder / _COMMIT_FILE).is_file():
            self.base_commit = (folder / _COMMIT_FILE).read_text().strip()
            self.network, _ = self._from_pretrained(config)
        else:
            self.network = getattr(library, self.auto_class).from_config(config, dtype=dtype, trust_remote_code=False)
        listed = folder / _NEW_WEIGHTS_FILE  # a model/ may have neither file
        self.new_weights = set(json.loads(listed.read_bytes())) if listed.is_file() else set()
        if (folder / _GENERATION_FILE).is_file():
            self.network.generation_config = library.GenerationConfig.from_pretrained(folder)


def pretrained_parts(model: nn.Module) -> list[PretrainedModel]:
    """Return the model itself if it wraps a network, or else the encoder under our own head."""
    return [module for module in model.modules() if isinstance(module, PretrainedModel)]


def text_inputs(sequence: Padded, side: str = "right") -> dict[str, Tensor]:
    """Name a field's tensors for a network, with the padding moved to `side`.

    Each family numbers its positions in its own way, so only padding on the right is safe for all of them.
    """
    mask, inputs = sequence.mask, {"input_ids": sequence.values}
    if "token_type_ids" in sequence.extras:
        inputs["token_type_ids"] = sequence.extras["token_type_ids"].long()
    if sequence.side != side:
        lengths = mask.sum(1, keepdim=True)
        inputs = {name: roll(values, -lengths if side == "right" else lengths) for name, values in inputs.items()}
        mask = mask.flip(1)
    return inputs | {"attention_mask": mask.long()}


def _without_autocast(module: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(hidden.device.type, enabled=False):
        return type(module).forward(module, hidden.to(module.q_bias.dtype), *args, **kwargs)


def _layers(keys: Iterable[str]) -> str:
    return some_names(sorted({key.removesuffix(".weight").removesuffix(".bias") for key in keys}), _NAMES_SHOWN)


def generation_config(published: Any, settings: Search) -> Any:
    """Return the config under which `transformers` decodes with these settings, and no others of the checkpoint's."""
    plain = transformers().GenerationConfig
    general = vars(plain())
    # Settings that the class does not know belong to one architecture, such as Whisper's languages.
    kept = {name: value for name, value in vars(published).items() if name in _KEPT or name not in general}
    kept.pop("_original_object_hash", None)
    if settings.temperature is not None:
        kept |= {"temperature": float(settings.temperature), "top_p": settings.top_p, "top_k": 0}
    return plain(
        **kept,
        do_sample=settings.temperature is not None,
        num_beams=settings.beams,
        max_new_tokens=settings.max_length,
        eos_token_id=settings.stop_ids,
        pad_token_id=settings.stop_ids[0],
        use_cache=True,
    )


def generate(network: Any, settings: Search, prompt_width: int, **inputs: Any) -> list[list[int]]:
    """Return the tokens after the first `prompt_width` of each row. A row that stops early repeats a stop token."""
    library = transformers()
    published = network.generation_config
    # It is swapped in, since `generate` would fill the gaps of a config that is passed from the checkpoint's.
    network.generation_config = generation_config(published, settings)
    try:
        # Not the network's own method: Whisper's wraps this one to split long clips, and drops the stop token.
        written: list[list[int]] = library.GenerationMixin.generate(network, **inputs)[:, prompt_width:].tolist()
    finally:
        network.generation_config = published
    return written
