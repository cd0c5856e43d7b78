"""The targets of conf/model. They import torch only when called, so that a config is checked in a moment."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from runner.console import notice
from runner.data.fields.needs import ModelNeeds
from runner.errors import Between, Count, require
from runner.models.lora import Lora
from runner.models.sizes import Sizes, refuse_huge_model

Rate = Annotated[float, Between(0, 0.99)]
Pool = Literal["mean", "max", "last", "scaled_sum"]
Pooling = list[Pool] | Pool | None
Option = TypeVar("Option", bound=Callable[..., Any])
Needs = Callable[[Mapping[str, Any]], ModelNeeds]

_TRANSFORMER_MATRICES = 12  # of hidden x hidden numbers, in a layer
_SUBSAMPLE = 2  # 50 steps a second, for speech of about 15 characters a second


def needs(of_settings: Needs) -> Callable[[Option], Option]:
    """Let a model option state what it needs of the data, as a function of its settings."""

    def mark(option: Option) -> Option:
        option.data_needs = of_settings  # type: ignore[attr-defined]
        return option

    return mark


def needs_of(option: Callable[..., Any], settings: Mapping[str, Any]) -> ModelNeeds:
    """Ask the option, and not a model, since the data is encoded before any model can be built."""
    stated: Needs | None = getattr(option, "data_needs", None)
    return stated(settings) if stated else ModelNeeds()


def _built_in_needs(settings: Mapping[str, Any]) -> ModelNeeds:
    return ModelNeeds(subsample=settings.get("subsample") or _SUBSAMPLE, decoder=True)


def _pretrained_needs(settings: Mapping[str, Any]) -> ModelNeeds:
    return ModelNeeds(
        pretrained=settings["name"],
        revision=settings.get("revision"),
        adapter=settings.get("adapter"),
        language=settings.get("language"),
        speech_task=settings.get("task"),
        class_means=settings.get("class_means") == "auto",
        new_head=settings.get("head") != "auto" or settings.get("head_hidden") is not None,
    )


def _refuse(what: str, **settings: Any) -> None:
    """Refuse those of these settings that were given."""
    for key, value in settings.items():
        require(value is None, f"model.{key} cannot apply to {what}. Remove it.")


@needs(_built_in_needs)
def recurrent(
    sizes: Sizes,
    cell: Literal["gru", "lstm"] = "gru",
    embedding: Count = 128,
    hidden: Count = 64,
    layers: Count = 1,
    dropout: Rate = 0.3,
    bidirectional: bool | None = None,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    vectors: str | None = None,
    freeze_vectors: bool = False,
    subsample: Count | None = None,
    ngram_heads: bool | Literal["auto"] = False,
) -> Any:
    from runner.models.embedding import reads_ngrams
    from runner.models.encoder_decoder import RecurrentDecoder
    from runner.models.recurrent import Recurrent

    require(not (sizes.causal and bidirectional), "model.bidirectional=true would show a language model its targets.")
    require(
        not sizes.packed,
        f"The {cell} model cannot take packed rows: its state would run from one piece into the next. "
        "Use model=transformer, or padding=bucketed.",
    )
    refuse_huge_model(sizes, embedding=embedding, hidden=hidden, layers=layers, head_hidden=head_hidden)
    both_ways = not sizes.causal if bidirectional is None else bidirectional
    backbone = partial(Recurrent, cell, embedding, hidden, layers, dropout, both_ways)
    decoder = partial(RecurrentDecoder, cell, embedding, hidden * (1 + both_ways), layers, dropout)
    classifies = not sizes.per_step and sizes.prior_logits() is not None
    fits = classifies and sizes.has_text and not sizes.features and reads_ngrams(sizes, vectors)
    require(
        fits or ngram_heads is not True,
        "model.ngram_heads is for classifying texts with tokenizer=backoff and without model.vectors. Remove it.",
    )
    settings = (dropout, pooling, head_hidden, vectors, freeze_vectors, subsample)
    return _around(backbone, sizes, embedding, *settings, decoder, ngram_heads=fits and bool(ngram_heads))


@needs(_built_in_needs)
def transformer(
    sizes: Sizes,
    embedding: Count | None = None,
    hidden: Count = 128,
    layers: Count = 2,
    heads: Count = 4,
    dropout: Rate = 0.1,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    vectors: str | None = None,
    freeze_vectors: bool = False,
    subsample: Count | None = None,
) -> Any:
    from runner.models.encoder_decoder import TransformerDecoder
    from runner.models.transformer import Transformer

    require(hidden % (2 * heads) == 0, f"model.hidden={hidden} must be a multiple of twice model.heads={heads}.")
    refuse_huge_model(
        sizes, _TRANSFORMER_MATRICES, embedding=embedding, hidden=hidden, layers=layers, head_hidden=head_hidden
    )
    width = embedding or hidden
    backbone = partial(Transformer, width, hidden, layers, heads, dropout, sizes.causal)
    decoder = partial(TransformerDecoder, width, hidden, layers, heads, dropout)
    return _around(backbone, sizes, width, dropout, pooling, head_hidden, vectors, freeze_vectors, subsample, decoder)


def bag(
    sizes: Sizes,
    embedding: Count = 64,
    dropout: Rate = 0.3,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    vectors: str | None = None,
    freeze_vectors: bool = False,
) -> Any:
    require(not sizes.per_step, "model=bag ignores the order of a text, and this task needs it. Use model=gru.")
    refuse_huge_model(sizes, embedding=embedding, head_hidden=head_hidden)
    return _around(None, sizes, embedding, dropout, pooling or "scaled_sum", head_hidden, vectors, freeze_vectors, None)


def _around(
    backbone: Callable[[], Any] | None,
    sizes: Sizes,
    width: int,
    dropout: float,
    pooling: Pooling,
    head_hidden: int | None,
    vectors: str | None,
    freeze_vectors: bool,
    subsample: int | None,
    decoder: Callable[[], Any] | None = None,
    ngram_heads: bool = False,
) -> Any:
    """Put the backbone between the front end that the inputs call for and the head that the target calls for."""
    from runner.models.assembler import Assembler, MaskFiller, NoBackbone, WithShortcut, WordTagger
    from runner.models.embedding import FrameEmbedding, TokenEmbedding
    from runner.models.encoder_decoder import EncoderDecoder
    from runner.models.ensemble import NgramEnsemble
    from runner.models.speech import Transcriber

    has_backbone, backbone = backbone is not None, backbone or partial(NoBackbone, width)
    of_head = {"pooling": pooling, "head_hidden": head_hidden}
    of_words = {"vectors": vectors, "freeze_vectors": freeze_vectors or None}
    if not sizes.features:
        _refuse("data without audio", subsample=subsample)
    elif sizes.per_step:
        _refuse("speech", **of_head, **of_words)
    elif not sizes.has_text:
        _refuse("speech", **of_words)
    if decoder and "decoder" in sizes.of_fields:
        _refuse("an encoder-decoder", **of_head, **of_words)
        return EncoderDecoder(sizes, width, backbone(), decoder(), dropout)
    if sizes.features and sizes.per_step:
        return Transcriber(sizes, width, backbone(), dropout)
    embed_tokens = partial(TokenEmbedding, sizes, width, dropout, vectors, freeze_vectors, scaled_ngrams=ngram_heads)
    if sizes.features:
        frames = FrameEmbedding(sizes, width, dropout, embed_tokens() if sizes.has_text else None)
        return Assembler(sizes, frames, backbone, pooling, dropout, head_hidden)
    tokens = embed_tokens()
    if ngram_heads:
        return NgramEnsemble(sizes, tokens, backbone, pooling, dropout, head_hidden)
    if sizes.of_fields.get("fills_masks"):
        return MaskFiller(sizes, tokens, backbone, pooling, dropout, head_hidden)
    if sizes.per_step:
        assembler = WordTagger if sizes.of_fields.get("marks_words") else Assembler
    else:
        assembler = WithShortcut if has_backbone and tokens.ngrams is not None else Assembler
    return assembler(sizes, tokens, backbone, pooling, dropout, head_hidden)


@needs(_pretrained_needs)
def pretrained(
    sizes: Sizes,
    name: str,
    revision: str | None = None,
    dropout: Rate | None = None,
    layerdrop: bool = False,
    pooling: Pooling = None,
    head_hidden: Count | None = None,
    adapter: bool | None = None,
    freeze_front: bool = False,
    mask_time_prob: Rate | None = None,
    language: str | None = None,
    task: Literal["transcribe", "translate"] | None = None,
    head: Literal["auto", "new"] | None = None,
    class_means: Literal["auto", False] = False,
    adversarial: Rate | Literal["auto"] = 0.0,
    boost_top_layers: Literal["auto", False] = False,
    lora: Lora | None = None,
    gradient_checkpointing: bool = False,
    dtype: Literal["float32", "bfloat16", "bf16"] = "float32",
) -> Any:
    from runner.models.pretrained.checkpoint import Checkpoint
    from runner.models.pretrained.tuning import tune

    for_speech = {"adapter": adapter, "freeze_front": freeze_front or None, "mask_time_prob": mask_time_prob}
    of_head = {"pooling": pooling, "head_hidden": head_hidden}
    if sizes.features:
        _refuse("speech", **of_head)
    else:
        _refuse("data without audio", **for_speech)
    if not sizes.per_step:
        _refuse("a clip's label", adapter=adapter)
    require(dropout is not None or not layerdrop, "model.layerdrop cannot apply without a model.dropout.")
    require(
        head != "new" or sizes.encoding.target.labels,
        "model.head=new cannot apply: it is for classes, quantities and tags. Remove it.",
    )
    checkpoint = Checkpoint(name, revision, dropout, "bfloat16" if dtype == "bf16" else dtype, layerdrop)
    has_decoder = "decoder" in sizes.of_fields
    require(
        (has_decoder and sizes.features) or (language is None and task is None),
        "model.language and model.task are for Whisper only. Remove them.",
    )
    if has_decoder:
        _refuse("an encoder-decoder", **of_head, **for_speech)
    require(dtype == "float32" or not sizes.features, "model.dtype cannot apply to speech. Use trainer.precision.")
    model = _pretrained_for_task(sizes, checkpoint, pooling, head_hidden, head, freeze_front, mask_time_prob)
    return tune(
        model,
        lora or Lora(),
        gradient_checkpointing,
        adversarial,
        boost_top_layers == "auto",
        announce=sizes.saved is None,
    )


def _pretrained_for_task(
    sizes: Sizes,
    checkpoint: Any,
    pooling: Pooling,
    head_hidden: int | None,
    head: str | None,
    freeze_front: bool,
    mask_time_prob: float | None,
) -> Any:
    from runner.data.audio.features import WhisperMel
    from runner.models.assembler import Assembler
    from runner.models.pretrained.causal import CausalModel
    from runner.models.pretrained.classifier import Classifier, Tagger, has_own_head
    from runner.models.pretrained.encoder import Encoder
    from runner.models.pretrained.encoder_decoder import TextToText, Whisper
    from runner.models.pretrained.masked import MaskedModel
    from runner.models.pretrained.sentences import SentenceEncoder
    from runner.models.pretrained.wav2vec import Wav2Vec, Wav2VecClassifier, WhisperClassifier

    if "decoder" in sizes.of_fields:
        return (Whisper if sizes.features else TextToText)(sizes, checkpoint)
    if sizes.features and sizes.per_step:
        return Wav2Vec(sizes, checkpoint, freeze_front, mask_time_prob)
    if sizes.features:
        require(
            head and len(sizes.encoding.inputs) == 1 and sizes.encoding.target.fits_head(sizes.num_outputs),
            "A pretrained speech model reads the clips alone, and its own head gives an output for each label. "
            "Leave out the other input columns and model.head, or use model=gru or model=transformer.",
        )
        if not isinstance(sizes.features, WhisperMel):
            return Wav2VecClassifier(sizes, checkpoint, head != "new", freeze_front, mask_time_prob)
        _refuse("Whisper", freeze_front=freeze_front or None, mask_time_prob=mask_time_prob)
        return WhisperClassifier(sizes, checkpoint, head != "new")
    if "recipe" in sizes.of_fields:
        _refuse("a pretrained embedding model", head_hidden=head_hidden)
        return SentenceEncoder(sizes, checkpoint, pooling)
    if sizes.causal or sizes.of_fields.get("fills_masks"):
        require(
            pooling is None and head_hidden is None,
            "model.pooling and model.head_hidden cannot apply to a language model.",
        )
        return (CausalModel if sizes.causal else MaskedModel)(sizes, checkpoint)
    if head and pooling is None and head_hidden is None:
        if sizes.per_step and sizes.num_outputs == len(sizes.encoding.target.labels):
            return Tagger(sizes, checkpoint, keep_head=head != "new")
        if has_own_head(sizes, checkpoint):
            return Classifier(sizes, checkpoint, keep_head=head != "new")
    columns = sizes.encoding.columns
    if len(columns.text) == 2 and not columns.pair and sizes.saved is None:
        notice(
            f"The model reads '{columns.text[0]}' and '{columns.text[1]}' apart. To let it compare them, as for "
            f"inference or similarity, set data.text=null 'data.pair=[{','.join(columns.text)}]'."
        )
    encoder = Encoder(sizes, checkpoint)
    dropout = 0.1 if checkpoint.dropout is None else checkpoint.dropout
    pooling = pooling if sizes.per_step else pooling or "mean"
    return Assembler(sizes, None, lambda: encoder, pooling, dropout, head_hidden)
