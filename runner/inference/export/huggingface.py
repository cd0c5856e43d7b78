"""A folder that `transformers` or `peft` loads. It is kept only if it gives the trained model's outputs."""

from pathlib import Path
from typing import Any

import numpy as np

from runner.console import notice
from runner.data.audio.alphabet import Alphabet
from runner.data.padding.base import NO_LIMIT
from runner.data.pretrained import load_pretrained, quiet
from runner.data.tokenizers.subwords import Pretrained
from runner.errors import RunError, UsageError, import_extra, require
from runner.inference.export.card import ADAPTER_CONFIG_FOLDER, model_card
from runner.inference.export.check import check_against_run, make_check
from runner.inference.export.folder import drafted
from runner.inference.load import SavedModel
from runner.models.precision import FLOAT32
from runner.models.pretrained.base import PretrainedModel, generation_config
from runner.models.pretrained.classifier import Classifier
from runner.models.pretrained.sentences import SentenceEncoder
from runner.models.sizes import Sizes
from runner.tasks.predictor import Predictor

_TOLERANCE = 1e-4  # as a share of the largest output, where that is above 1


def write(saved: SavedModel, predictor: Predictor, out: Path, adapter: bool, inexact: bool) -> float:
    """Return the largest difference between the outputs of the export and of the trained model."""
    task, model = predictor.task, _exportable(predictor, adapter)
    require(
        not adapter or not saved.config.get("init_from"),
        "--adapter cannot apply: this adapter was trained on an earlier run's weights (init_from), and does not fit "
        f"{model.checkpoint.name}. Leave the flag out, or train on an export of that run as model.name.",
    )
    sizes = saved.sizes(task)
    check_against_run(saved, model.cpu().network, sizes)
    model.float()
    predictor.precision = FLOAT32
    with quiet(), drafted(out) as draft:
        check = make_check(predictor, sizes)
        if not adapter:
            model.merge_adapter()
        model.prepare_export(sizes)
        lost = task.export_calibration(model) if task.calibration else []
        if predictor.padding.truncate == "both" and _truncates(predictor):
            lost.append("padding.truncate=both, and keeps the start of a text that is too long")
        if sizes.features and sizes.max_length:
            lost.append("padding.max_length for clips, and hears all of a clip that is too long")
        about_lost = f"transformers has no {'. It has no '.join(lost)}."
        require(inexact or not lost, f"The export would answer otherwise: {about_lost} To accept that, add --inexact.")
        if task.always_writes:
            network = model.unwrapped
            network.generation_config = generation_config(network.generation_config, task.search())
        _write_preprocessing(predictor, sizes, draft)
        task.target.write_export(draft, model, int(predictor.padding.limits[0]))
        if adapter:
            _write_adapter(model, draft)
        else:
            model.network.save_pretrained(draft)
        tokenizer = load_pretrained("AutoTokenizer", str(draft)) if task.encoding.uses_tokenizer else None
        difference = check.difference(_load(model, draft, adapter), tokenizer)
        if not difference <= _TOLERANCE * max(1.0, float(np.abs(check.expected).max())):
            why = " An adapter leaves out other trained weights: try without --adapter." if adapter else ""
            raise RunError(
                f"Nothing was exported: the outputs differ from the trained model's by {difference:.2g}.{why}"
            )
        (draft / "README.md").write_text(model_card(saved, model, task.encoding, adapter), encoding="utf-8")
    if lost:
        notice(about_lost)
    return difference


def _exportable(predictor: Predictor, adapter: bool) -> PretrainedModel:
    model, encoding = predictor.model, predictor.task.encoding
    if not isinstance(model, PretrainedModel):
        if len(encoding.inputs) > 1:
            raise UsageError(
                f"This model cannot be exported: it reads the columns {', '.join(encoding.columns.inputs)} apart, and "
                "a transformers model takes one input. Train on one column under data.text, or two under data.pair."
            )
        raise UsageError(
            "This model cannot be exported: it has runner's own pooling and head. Train it again with "
            "model.head=auto, and without model.pooling and model.head_hidden."
        )
    require(
        predictor.padding.mask,
        "This model cannot be exported: with padding.mask=false, its answers depend on the padding.",
    )
    require(
        not adapter or model.has_adapter,
        "--adapter cannot apply: this model has no adapter. Leave the flag out, or train with model.lora.rank=8.",
    )
    return model


def _truncates(predictor: Predictor) -> bool:
    """Taggers and language models split a long text, so the limit that they were trained with is not theirs."""
    model: Any = predictor.model
    takes_one_piece = isinstance(model, Classifier | SentenceEncoder) or model.network.config.is_encoder_decoder
    return bool(takes_one_piece and predictor.padding.truncates and predictor.padding.limits[0] < NO_LIMIT)


def _write_adapter(model: PretrainedModel, folder: Path) -> None:
    settings, name = model.network.active_peft_config, model.checkpoint.name
    settings.base_model_name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
    settings.revision = model.base_commit or model.checkpoint.revision
    model.network.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the hub
    model.network.config.save_pretrained(folder / ADAPTER_CONFIG_FOLDER)
    if model.network.can_generate():
        model.network.generation_config.save_pretrained(folder / ADAPTER_CONFIG_FOLDER)


def _load(model: PretrainedModel, folder: Path, adapter: bool) -> Any:
    """Load an export in the way that its model card shows."""
    if not adapter:
        return load_pretrained(model.auto_class, str(folder))
    base = load_pretrained(
        model.auto_class,
        model.checkpoint.name,
        revision=model.base_commit or model.checkpoint.revision,
        config=load_pretrained("AutoConfig", str(folder), subfolder=ADAPTER_CONFIG_FOLDER),
        dtype=model.checkpoint.dtype,  # the adapter was trained on weights that were rounded to it
        ignore_mismatched_sizes=True,
    ).float()
    return import_extra("peft", "lora").PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()


def _write_preprocessing(predictor: Predictor, sizes: Sizes, folder: Path) -> None:
    """Write the tokenizer and the feature extractor, set up to give a network what our own fields give it."""
    if sizes.features:
        sizes.features.extractor.save_pretrained(folder)
    if not sizes.encoding.uses_tokenizer:
        return
    ours = sizes.encoding.tokenizer
    if not isinstance(ours, Pretrained | Alphabet):
        raise UsageError(
            "This model cannot be exported: its tokenizer is one of runner's own. Train with tokenizer=pretrained."
        )
    theirs = _text_tokenizer(predictor, ours.loaded) if isinstance(ours, Pretrained) else ours.for_transformers(folder)
    theirs.save_pretrained(folder)


def _text_tokenizer(predictor: Predictor, tokenizer: Any) -> Any:
    model: Any = predictor.model
    padding = predictor.padding
    if template := predictor.task.target.chat_template():
        tokenizer.chat_template = template
    if isinstance(model, Classifier):
        tokenizer.padding_side = model.padding_side
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.network.config.get_text_config().pad_token_id)
    if isinstance(model, SentenceEncoder):
        tokenizer.padding_side = "right"
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(predictor.task.encoding.tokenizer.pad_id)
    for field in predictor.task.encoding.inputs:
        field.prepare_export(tokenizer)
    if _truncates(predictor):
        tokenizer.model_max_length = int(padding.limits[0])
        side = "left" if padding.truncate == "tail" else "right"
        tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = side
    tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side  # a side is saved only if it was given
    return tokenizer
