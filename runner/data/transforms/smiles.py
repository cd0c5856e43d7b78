"""Other spellings of the same molecule."""

from typing import Annotated, Any

import numpy as np

from runner.data.corpus import Columns
from runner.data.sources.molecules import chemistry
from runner.errors import Between, require


def randomize_smiles(
    row: dict[str, Any], rng: np.random.Generator, columns: Columns, copies: Annotated[int, Between(1)] = 1
) -> list[str]:
    """`copies` spellings, each from a random numbering of the atoms. RDKit's own `doRandom` cannot be seeded a row."""
    chem, smiles = chemistry(), row[columns.text[0]]
    molecule = chem.MolFromSmiles(smiles)
    require(
        molecule is not None and smiles,
        f"randomize_smiles: '{smiles}' is no molecule. data=smiles leaves such rows out.",
    )
    numberings = [rng.permutation(molecule.GetNumAtoms()).tolist() for _ in range(copies)]
    return [chem.MolToSmiles(chem.RenumberAtoms(molecule, each), canonical=False) for each in numberings]
