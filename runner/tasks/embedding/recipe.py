"""How a checkpoint makes a vector of a text, as the files of `sentence-transformers` state it: read and written."""

import json
from pathlib import Path
from typing import Any, TypedDict

from runner.console import notice
from runner.data.fields.needs import ModelNeeds
from runner.errors import UsageError
from runner.runs.hub_commits import commit_of

# Each way to pool, and its flag in the form of 1_Pooling/config.json that all versions of the library read.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Recipe(TypedDict):
    pooling: list[str]  # the results stand side by side
    pools_prompt: bool
    lowercase: bool
    query_prompt: str
    match_prompt: str
    other_layers: list[str]  # such as Dense, which we do not run


PLAIN = Recipe(pooling=["mean"], pools_prompt=True, lowercase=False, query_prompt="", match_prompt="", other_layers=[])


def read_recipe(needs: ModelNeeds) -> Recipe:
    if not (modules := _read(needs, "modules.json")):
        return PLAIN
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    pooling = _read(needs, f"{folders['Pooling']}/config.json") if "Pooling" in folders else {}
    modes = pooling.get("pooling_mode") or [mode for mode, flag in _FLAGS.items() if pooling.get(flag)] or "mean"
    settings = _read(needs, "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}

    def prompt(*names: str) -> str:
        default = prompts.get(settings.get("default_prompt_name")) or ""
        stated = [prompts[name] or "" for name in names if name in prompts]
        return str(next(filter(None, stated), "") if stated else default)

    return Recipe(
        pooling=[modes] if isinstance(modes, str) else modes,
        pools_prompt=pooling.get("include_prompt", True),
        lowercase=_read(needs, "sentence_bert_config.json").get("do_lower_case", False),
        query_prompt=prompt("query"),
        match_prompt=prompt("document", "passage", "corpus"),
        other_layers=sorted(folders.keys() - {"Transformer", "Pooling", "Normalize"}),
    )


def _read(needs: ModelNeeds, name: str) -> Any:
    """Return one of the checkpoint's JSON files, or {} if it has no such file."""
    from huggingface_hub import errors, hf_hub_download

    checkpoint = str(needs.pretrained)
    file = Path(checkpoint, name)
    try:
        if not Path(checkpoint).is_dir():
            revision = commit_of(checkpoint, needs.revision) or needs.revision
            file = Path(hf_hub_download(checkpoint, name, revision=revision))
        return json.loads(file.read_bytes())
    except errors.LocalEntryNotFoundError:
        notice(f"No {name} of {checkpoint} could be fetched. Any pooling or prompts that it states are not used.")
        return {}
    except (errors.EntryNotFoundError, FileNotFoundError):
        return {}
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(f"model.name: cannot read {name} of {checkpoint}: {reason}. Fetch the model again.") from None


def write_recipe(recipe: Recipe, folder: Path, width: int, max_length: int) -> None:
    """`width` is that of a token's vector. A plain `encode` then gives the vector of a query, as `embed` does."""
    modes, layers = recipe["pooling"], {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    flags = {flag: mode in modes for mode, flag in _FLAGS.items()}
    pooling = flags if modes == [mode for mode in _FLAGS if mode in modes] else {"pooling_mode": modes}
    files = {
        "modules.json": [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{layer}"}
            for number, (layer, path) in enumerate(layers.items())
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            **pooling,
            "include_prompt": recipe["pools_prompt"],
        },
        "sentence_bert_config.json": {"max_seq_length": max_length, "do_lower_case": recipe["lowercase"]},
        "config_sentence_transformers.json": {
            "prompts": {"query": recipe["query_prompt"], "document": recipe["match_prompt"]},
            "default_prompt_name": "query" if recipe["query_prompt"] else None,
            "similarity_fn_name": "cosine",
        },
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=1))
