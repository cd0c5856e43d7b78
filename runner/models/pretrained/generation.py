"""Decoding with the `generate` of `transformers`, by our settings alone."""

from typing import Any

from runner.data.pretrained import transformers
from runner.models.search import Search

# What a checkpoint's generation_config says of its own tokens. Its sampling, beams and penalties are not used.
_KEPT = ("decoder_start_token_id", "forced_bos_token_id", "suppress_tokens", "begin_suppress_tokens")


def generate(network: Any, settings: Search, prompt_width: int, **inputs: Any) -> list[list[int]]:
    """Return the tokens after the first `prompt_width` of each row. A row that stops early repeats a stop token."""
    library = transformers()
    network = network.get_base_model() if hasattr(network, "get_base_model") else network  # adapters stay in its layers
    published = network.generation_config
    sampling = {}
    if settings.temperature is not None:
        sampling = {"temperature": float(settings.temperature), "top_p": settings.top_p, "top_k": 0}
    # It is swapped in, since `generate` would fill the gaps of a config that is passed from the checkpoint's.
    network.generation_config = library.GenerationConfig(
        **{name: getattr(published, name, None) for name in _KEPT},
        **sampling,
        do_sample=bool(sampling),
        num_beams=settings.beams,
        max_new_tokens=settings.max_length,
        eos_token_id=settings.stop_ids,
        pad_token_id=settings.stop_ids[0],
        use_cache=True,
    )
    try:
        # Not the network's own method: Whisper's wraps this one to split long clips, and drops the stop token.
        written: list[list[int]] = library.GenerationMixin.generate(network, **inputs)[:, prompt_width:].tolist()
    finally:
        network.generation_config = published
    return written
