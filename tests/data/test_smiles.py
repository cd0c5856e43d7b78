import numpy as np
import pytest
from rdkit import Chem
from support import TINY, inspect, prepare, read_csv, succeed, train

from runner.data.corpus import Columns
from runner.data.epoch import Position
from runner.data.transforms.smiles import randomize_smiles


def canonical(smiles):
    return Chem.CanonSmiles(smiles)


@pytest.fixture(scope="module")
def molecules(tmp_path_factory):
    path = tmp_path_factory.mktemp("molecules") / "molecules.smi"
    lines = [
        f"{'C' * n}{ring}{end}"
        for n in range(1, 9)
        for ring in ("c1ccccc1", "C1CCC2CCCC2C1")
        for end in ("Cl", "Br", "[O-]", "N")
    ]
    path.write_text("\n".join([f"{each} name{n}" for n, each in enumerate([*lines, "C1CC", "OCC", "CCO"])]))
    return path


def test_spellings_change_with_each_refresh_and_the_molecules_never_do(real_data):
    settings = [
        "data=smiles",
        f"data.path={real_data / 'smiles' / 'esol.csv'}",
        "data.limit=200",
        "trainer.max_epochs=3",
    ]
    with prepare(*settings, "refresh.workers=0") as prepared:
        source = dict(zip(*(prepared.corpus.train[name].to_pylist() for name in ("_id", "smiles")), strict=True))
        epochs = [
            dict(zip(*(window.table[name].to_pylist() for name in ("_id", "smiles")), strict=True))
            for window in prepared.pipeline.windows(Position())
        ]
    assert len(epochs) == 3
    for before, now in zip([source, *epochs], epochs, strict=False):
        assert {key: canonical(each) for key, each in now.items()} == {
            key: canonical(each) for key, each in source.items()
        }
        assert sum(now[key] != before[key] for key in now) > 0.7 * len(now)


@pytest.mark.parametrize(
    "smiles",
    [
        "C1=CC=CC=C1N(=O)=O",
        "CC1(C)CCCC(C)(C)N1[O]",
        "CC[N@@]1CC1(C)C",
        "F/C=C\\[C@H](N)c1cc[nH]c1",
        "[2H]c1cc[n+]([O-])cc1.[Na+].[Cl-]",
    ],
)
def test_a_spelling_keeps_the_molecule_and_the_files_conventions(smiles):
    spellings = randomize_smiles({"smiles": smiles}, np.random.default_rng(0), Columns(text=("smiles",)), copies=20)
    assert set(map(canonical, spellings)) == {canonical(smiles)} and len(set(spellings)) > 5
    assert {each.count(mark) == smiles.count(mark) for each in spellings for mark in "c+="} == {True}


def test_invalid_molecules_are_named_and_spellings_of_one_share_a_split(molecules):
    assert (
        "Invalid molecules: C1CC"
        in succeed("inspect", "data=smiles", f"data.path={molecules}", "refresh.workers=0").err
    )
    assert inspect("data=smiles", f"data.path={molecules}", "refresh.workers=0")["data/dropped_rows"] == 1
    for seed in range(6):
        sizes = ["data.val_size=0.3", "data.test_size=0.3", f"data.split_seed={seed}"]
        with prepare("data=smiles", f"data.path={molecules}", "refresh=never", *sizes) as prepared:
            splits = [set(getattr(prepared.corpus, name)["smiles"].to_pylist()) for name in ("train", "val", "test")]
        assert any({"OCC", "CCO"} <= each for each in splits)


def test_samples_are_judged_as_rdkit_judges_them(molecules, tmp_path):
    settings = ["data=smiles", f"data.path={molecules}", *TINY, "model.hidden=32", "model.layers=1", "refresh=never"]
    settings += ["padding.batch_size=8", "optim.lr=0.03", "trainer.max_epochs=20", "trainer.check_val_every_n_epoch=20"]
    results = train(tmp_path, *settings, "samples.count=100").results()
    with prepare(*settings) as prepared:
        trained_on = set(map(canonical, prepared.corpus.train["smiles"].to_pylist()))
    samples = [row["sample"] for row in read_csv(tmp_path / "samples.csv")]
    valid = [canonical(each) for each in samples if each and Chem.MolFromSmiles(each)]
    assert results["samples/validity"] == len(valid) / 100 > 0.5
    assert results["samples/uniqueness"] == len(set(valid)) / len(valid)
    assert results["samples/novelty"] == len(set(valid) - trained_on) / len(set(valid))


def test_the_sample_is_rdkits_nci_set_and_is_called_so():
    outcome = succeed("inspect", "data=smiles", "data.origin=sample", "data.limit=50", "refresh.workers=0")
    assert "NCI sample" in outcome.err
