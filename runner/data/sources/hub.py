"""Turns a hub data set into files, so that it is read like any other. HF_TOKEN is taken from the environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from runner.data.files import DataFile
from runner.data.sources.origin import why_not_served
from runner.errors import RunError, UsageError, nearest


def download_files(hub_id: str, names: Sequence[str], revision: str | None) -> Path:
    """Download these files of the repository byte for byte, and give the folder that holds them."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(hub_id, name, repo_type="dataset", revision=revision) for name in names]
    except Exception as error:
        raise _failure(hub_id, error) from None
    return Path(paths[0]).parent


def load_splits(hub_id: str, name: str | None, split: str | None, revision: str | None) -> dict[str, Any]:
    """Load each split as a Dataset, by its name. If `split` picks one, it is the only one and is called train."""
    import datasets

    try:
        splits = datasets.load_dataset(hub_id, name, revision=revision)
    except Exception as error:
        raise _failure(hub_id, error) from None
    if split is not None and split not in splits:
        raise UsageError(f"data.split: {hub_id} has no split '{split}'. {nearest(split, splits)}")
    return {"train": splits[split]} if split else dict(splits)


def download_splits(hub_id: str, name: str | None, split: str | None, revision: str | None, folder: Path) -> Path:
    """Write each split to `folder` as Parquet, with class numbers turned back into their names."""
    import datasets

    for split_name, rows in load_splits(hub_id, name, split, revision).items():
        table = rows.with_format("arrow")[:]
        for column, feature in rows.features.items():
            if isinstance(feature, datasets.ClassLabel):
                names = [None if n is None or n < 0 else feature.names[n] for n in table[column].to_pylist()]
                table = table.set_column(table.column_names.index(column), column, pa.array(names, pa.string()))
        pq.write_table(table.replace_schema_metadata(), folder / f"{split_name}.parquet")
    return folder


def list_splits(hub_id: str, subset: str | None, revision: str | None, key: str) -> dict[str, list[DataFile]]:
    """List each split's files without fetching them. `datasets` reads the data set's card, and pins a commit."""
    import datasets

    try:
        files = datasets.load_dataset_builder(hub_id, name=subset, revision=revision).config.data_files
    except (FileNotFoundError, ValueError) as error:
        raise UsageError(
            f"{key}: the hub does not serve {hub_id} as asked. Check {key}.subset, {key}.revision and, "
            f"for gated data, HF_TOKEN. It says: {str(error).strip()}"
        ) from None
    except Exception as error:  # each release of the hub's client has other classes for a failed connection
        raise RunError(
            f"{key}: the files of {hub_id} could not be listed ({type(error).__name__}). "
            f"Try again, or set {key}.path to a local copy."
        ) from None
    return {
        str(split): [DataFile(str(url), str(url).rpartition("@")[2]) for url in urls] for split, urls in files.items()
    }


def _failure(hub_id: str, error: Exception) -> Exception:
    if refusal := why_not_served(hub_id):
        return UsageError(
            f"data.path: {hub_id} is not a local path, and {refusal}. Check the spelling, the network and HF_TOKEN."
        )
    # The hub's library calls a failed connection a file that is not found locally.
    if isinstance(error, ValueError | FileNotFoundError) and type(error).__name__ != "LocalEntryNotFoundError":
        return UsageError(f"The hub data set {hub_id} did not load: {error}\nCheck data.subset and data.revision.")
    return RunError(f"The download of {hub_id} broke off: {error}\nRun the same command again.")
