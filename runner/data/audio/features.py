"""From samples to what a model is fed, and how many steps go in and come out, known before any clip is decoded."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from runner.data.pretrained import load_pretrained, transformers
from runner.errors import require

_SHORTEST_S = 0.05  # silence is added up to this, so that every model gives at least one step
_WINDOW_S, _HOP_S = 0.025, 0.010
_RANGE = 1e-8  # 80 dB: bands that a low sample rate left empty would otherwise set the scale
_EXTRACTORS = {"wav2vec2": "Wav2Vec2FeatureExtractor", "wav2vec2-bert": "SeamlessM4TFeatureExtractor"}


@dataclass(kw_only=True)
class Features(ABC):
    """The fields are plain JSON, saved with the model."""

    sample_rate: int
    convolutions: list[list[int]]  # the kernel, stride and padding of each of the model's layers that shortens
    bins: int = 0  # frequency bands; 0 for a waveform
    stacked: int = 1  # frames that are joined into one step
    pad_value: float = 0.0

    longest_s: ClassVar[int | None] = None  # of a clip, beyond which the model hears nothing

    @property
    def width(self) -> int:
        return self.bins * self.stacked or 1

    @property
    def hop(self) -> int:
        return round(_HOP_S * self.sample_rate)

    @property
    def steps_per_second(self) -> float:
        return self.sample_rate / (self.hop * self.stacked if self.bins else 1)

    def lengths(self, seconds: np.ndarray) -> np.ndarray:
        return self._steps(np.floor(np.maximum(seconds, _SHORTEST_S) * self.sample_rate + 0.5).astype(np.int64))

    def output_lengths(self, lengths: Any) -> Any:
        """Return the model's output steps for an array or a tensor of input steps."""
        for kernel, stride, padding in self.convolutions:
            lengths = (lengths + 2 * padding - kernel) // stride + 1
        return lengths

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Return float32 [steps, width], or [steps] for a waveform."""
        missing = int(_SHORTEST_S * self.sample_rate + 0.5) - len(samples)
        return self._extract(np.pad(samples, (0, missing)) if missing > 0 else samples).astype(np.float32, copy=False)

    @abstractmethod
    def _steps(self, samples: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _extract(self, samples: np.ndarray) -> np.ndarray: ...


@dataclass(kw_only=True)
class LogMel(Features):
    """25 ms Hann windows every 10 ms, HTK mel bands, scaled to mean 0 and variance 1 over the clip."""

    @classmethod
    def of(cls, sample_rate: int, bins: int, subsample: int) -> "LogMel":
        features = cls(sample_rate=sample_rate, bins=bins, convolutions=[[2 * subsample + 1, subsample, subsample]])
        require(
            features._filters.any(axis=0).all(),
            f"data.mel_bins={bins} leaves some bands empty at data.sample_rate={sample_rate}. Lower it.",
        )
        return features

    @cached_property
    def _window(self) -> np.ndarray:
        return np.hanning(round(_WINDOW_S * self.sample_rate) + 1)[:-1].astype(np.float32)

    @property
    def _fft_size(self) -> int:
        return 1 << (len(self._window) - 1).bit_length()

    @cached_property
    def _filters(self) -> np.ndarray:
        """[frequencies, bins]: triangles."""
        edges = 700 * np.expm1(np.linspace(0, np.log1p(self.sample_rate / 2 / 700), self.bins + 2))
        hertz = np.fft.rfftfreq(self._fft_size, 1 / self.sample_rate)
        triangles = [np.interp(hertz, edges[band : band + 3], [0, 1, 0]) for band in range(self.bins)]
        return np.stack(triangles, axis=1).astype(np.float32)

    def _steps(self, samples: np.ndarray) -> np.ndarray:
        return samples // self.hop + 1

    def _extract(self, samples: np.ndarray) -> np.ndarray:
        size = len(self._window)
        frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, (size // 2, size - size // 2)), size)
        power = np.square(np.abs(np.fft.rfft(frames[:: self.hop] * self._window, self._fft_size))) @ self._filters
        levels = np.log(np.maximum(power, max(float(power.max()) * _RANGE, 1e-20)))
        return (levels - levels.mean()) / max(float(levels.std()), 0.01)


@dataclass(kw_only=True)
class Extracted(Features):
    """A pretrained model's own feature extractor."""

    family: str
    settings: dict[str, Any]
    adapter: bool

    @classmethod
    def of(cls, name: str, revision: str | None, adapter: bool | None) -> "Extracted":
        config = speech_config(name, revision)
        extractor = load_pretrained("AutoFeatureExtractor", name, revision=revision)
        require(
            type(extractor).__name__ == _EXTRACTORS[config.model_type],
            f"model.name: {name} has a {type(extractor).__name__}, and a {config.model_type} model takes a "
            f"{_EXTRACTORS[config.model_type]}. Correct its preprocessor_config.json.",
        )
        on_frames = config.model_type == "wav2vec2-bert"
        if adapter is None:
            adapter = config.add_adapter or (on_frames and not has_ctc_head(config))
        layers = (
            [] if on_frames else [[*layer, 0] for layer in zip(config.conv_kernel, config.conv_stride, strict=True)]
        )
        padding = config.adapter_stride // 2 if on_frames else 1
        if adapter:
            layers += [[config.adapter_kernel_size, config.adapter_stride, padding]] * config.num_adapter_layers
        return cls(
            sample_rate=extractor.sampling_rate,
            convolutions=layers,
            bins=extractor.num_mel_bins if on_frames else 0,
            stacked=extractor.stride if on_frames else 1,
            pad_value=float(extractor.padding_value),
            family=config.model_type,
            settings=extractor.to_dict(),
            adapter=adapter,
        )

    def __post_init__(self) -> None:
        self.extractor = getattr(transformers(), _EXTRACTORS[self.family]).from_dict(dict(self.settings))

    def _steps(self, samples: np.ndarray) -> np.ndarray:
        return ((samples - 400) // 160 + 1) // self.stacked if self.bins else samples  # Kaldi's window and hop

    def _extract(self, samples: np.ndarray) -> np.ndarray:
        made = self.extractor(samples, sampling_rate=self.sample_rate, return_attention_mask=True, return_tensors="np")
        return made[self.extractor.model_input_names[0]][0, : made["attention_mask"].sum()]


@dataclass(kw_only=True)
class WhisperMel(Features):
    """Whisper's own frames of a clip, up to the first that hold only the silence which fills its 30 seconds."""

    settings: dict[str, Any]

    longest_s: ClassVar[int | None] = 30

    @classmethod
    def of(cls, name: str, revision: str | None) -> "WhisperMel":
        family = load_pretrained("AutoConfig", name, revision=revision).model_type
        require(family == "whisper", f"model.name: {name} is a {family} model. To write from clips, name a Whisper.")
        extractor = load_pretrained("AutoFeatureExtractor", name, revision=revision)
        rate, bins = extractor.sampling_rate, extractor.feature_size
        return cls(sample_rate=rate, convolutions=[], bins=bins, settings=extractor.to_dict())

    def __post_init__(self) -> None:
        self.extractor = transformers().WhisperFeatureExtractor.from_dict(dict(self.settings))
        self.frames: int = self.extractor.nb_max_frames

    def _steps(self, samples: np.ndarray) -> np.ndarray:
        steps = samples // self.hop + 4  # a window reaches less than two hops back, so the last frame is silent
        return np.where(samples > self.extractor.n_samples, steps, np.minimum(steps, self.frames))

    def _extract(self, samples: np.ndarray) -> np.ndarray:
        made = self.extractor(samples, sampling_rate=self.sample_rate, return_tensors="np")
        return made["input_features"][0].T[: int(self._steps(np.array(len(samples))))]


def speech_config(name: str, revision: str | None) -> Any:
    config = load_pretrained("AutoConfig", name, revision=revision)
    require(config.model_type != "whisper", f"model.name: {name} writes with a decoder. Add data.task=seq2seq.")
    require(
        config.model_type in _EXTRACTORS,
        f"model.name: {name} is a {config.model_type} model. For speech, name a Wav2Vec2 or Wav2Vec2-BERT model, "
        "such as facebook/w2v-bert-2.0.",
    )
    return config


def has_ctc_head(config: Any) -> bool:
    return any(name.endswith("ForCTC") for name in config.architectures or ())
