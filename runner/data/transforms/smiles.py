"""Other spellings of the same molecule."""

from typing import Annotated, Any

import numpy as np

from runner.data.corpus import Columns
from runner.data.parsers.molecules import chemistry
from runner.errors import Between, require


def randomize_smiles(
    row: dict[str, Any], rng: np.random.Generator, columns: Columns, copies: Annotated[int, Between(1)] = 1
) -> list[str]:
    """Spell a molecule `copies` times, by random numberings of its atoms: RDKit's `doRandom` takes no generator.

    The file's conventions stay, such as Kekulé rings and N(=O)=O. RDKit would put its own in their place, and the
    held-out rows would then be written in a way that training never saw.
    """
    chem, smiles = chemistry(), row[columns.text[0]]
    molecule = chem.MolFromSmiles(smiles, sanitize=False)
    require(
        molecule is not None and smiles,
        f"randomize_smiles: '{smiles}' is no molecule. data=smiles leaves such rows out.",
    )
    molecule.UpdatePropertyCache(strict=False)
    # Without these, the radical [O] would be written as O, and a ring's chiral nitrogen would lose its hand.
    perceive = chem.SANITIZE_FINDRADICALS | chem.SANITIZE_SYMMRINGS | chem.SANITIZE_SETHYBRIDIZATION
    chem.SanitizeMol(molecule, perceive | chem.SANITIZE_SETCONJUGATION)
    chem.AssignStereochemistry(molecule, cleanIt=True)
    numberings = [rng.permutation(molecule.GetNumAtoms()).tolist() for _ in range(copies)]
    return [chem.MolToSmiles(chem.RenumberAtoms(molecule, numbering), canonical=False) for numbering in numberings]
