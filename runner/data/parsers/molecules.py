"""Tables of SMILES. Spellings of one molecule stay in one split, and strings that are no molecule are left out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.console import excerpt, notice, progress
from runner.data.corpus import Columns
from runner.data.files.columns import with_column
from runner.data.parsers.table import Table
from runner.data.rows.splitting import GROUP
from runner.data.scratch import Scratch
from runner.data.seen import hash_cells
from runner.errors import import_extra, require


@cache
def chemistry() -> Any:
    """Import rdkit.Chem, and keep it from printing a line for every invalid string."""
    import_extra("rdkit.RDLogger", "smiles").DisableLog("rdApp.*")
    return import_extra("rdkit.Chem", "smiles")


def canonical(smiles: str) -> str | None:
    """Return the canonical SMILES, or None for a string that is no molecule.

    That includes one with a space, since RDKit would take what follows it for a name.
    """
    molecule = chemistry().MolFromSmiles(smiles) if len(smiles.split()) == 1 and smiles.isascii() else None
    return None if molecule is None else chemistry().MolToSmiles(molecule)


@dataclass(kw_only=True)
class Molecules(Table):
    def code_version(self) -> str | None:
        return import_extra("rdkit", "smiles").__version__ if super().code_version() is not None else None

    def clean(self, rows: pa.Table, columns: Columns) -> tuple[pa.Table, dict[str, np.ndarray]]:
        require(len(columns.text) == 1, "Name one column of SMILES under data.text.")
        column = columns.text[0]
        stripped = pc.utf8_trim_whitespace(rows[column])
        spellings, forms = stripped.to_pylist(), []
        with progress("Checking molecules", len(spellings)) as update:
            for done, smiles in enumerate(spellings):
                forms.append(canonical(smiles))
                update(done)
        invalid = np.array([form is None for form in forms])
        require(not invalid.all(), f"data.text: no cell of '{column}' is a molecule. Name the column of SMILES.")
        if named := [excerpt(spellings[row], 60) for row in np.flatnonzero(invalid) if spellings[row]]:
            notice(f"Invalid molecules: {', '.join(named[:10])}" + (" ..." if len(named) > 10 else ""))
        rows = with_column(rows, column, stripped)
        return rows.append_column(GROUP, pa.array(forms, pa.large_string())), {"invalid_molecule": invalid}

    def cell_hashes(
        self, rows: pa.Table, columns: Columns, used: np.ndarray, scratch: Scratch
    ) -> dict[str, np.ndarray]:
        """In SMILES a capital is another symbol."""
        as_written = hash_cells(rows[columns.text[0]], scratch, exactly=True)
        return super().cell_hashes(rows, columns, used, scratch) | {columns.text[0]: as_written}

    def judge(self, train: pa.Table) -> Callable[[list[str]], dict[str, float | None]]:
        trained_on = train[GROUP]

        def scores(samples: list[str]) -> dict[str, float | None]:
            valid = [form for form in map(canonical, samples) if form is not None]
            unique = set(valid)
            return {
                "validity": len(valid) / len(samples),
                "uniqueness": len(unique) / len(valid) if valid else None,
                "novelty": len(unique - set(trained_on.to_pylist())) / len(unique) if unique else None,
            }

        return scores
