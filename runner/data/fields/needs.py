"""What a model asks of the data. It is stated before any row is encoded, so the data never looks at a model."""

from dataclasses import dataclass
from typing import Any

from runner.data.pretrained import load_pretrained


@dataclass(frozen=True)
class ModelNeeds:
    pretrained: str | None = None  # the checkpoint whose feature extractor and architecture the data has to fit
    revision: str | None = None
    subsample: int = 1  # how many log-mel frames the model joins into one step
    adapter: bool | None = None  # whether a pretrained speech model ends in a layer that halves the steps
    decoder: bool = False  # the model writes an answer with a decoder of its own, and not as the rest of the prompt
    language: str | None = None  # what Whisper is told that it hears
    speech_task: str | None = None  # whether Whisper transcribes, or translates into English
    new_head: bool = False  # the outputs of a checkpoint's trained head are not wanted
    class_means: bool = False  # a new head may start from the means of the classes
    saved_config: str | None = None  # under init_from, the folder of the earlier run's copy of the checkpoint's config

    def config(self) -> Any:
        """Load the config of the pretrained model."""
        if self.saved_config is not None:
            return load_pretrained("AutoConfig", self.saved_config)
        return load_pretrained("AutoConfig", str(self.pretrained), revision=self.revision)

    def has_decoder(self) -> bool:
        """Tell whether an answer is a sequence of its own. A pretrained model's config decides that for it."""
        if self.pretrained is None:
            return self.decoder
        return bool(self.config().is_encoder_decoder)
