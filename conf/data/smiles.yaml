# @package _global_
# A language model of molecules, on new random spellings each epoch.
defaults:
  - _table
  - _self_
  - override /tokenizer: smiles
  - override /model: lstm
  - override /refresh: augment

data:
  _target_: runner.data.parsers.molecules.Molecules
  name: smiles
  text: smiles
  task: language_model
  hub: katielink/moses
  fallback: sample
  sample: runner.data.rows.samples.write_molecules
  sample_name: NCI sample
  how_to_get: Give a CSV file with a smiles column, or a .smi file, as data.path.
  suggested:
    max_length: 128
    lowercase: false
    embedding: 64
    hidden: 256
    layers: 2
    dropout: 0.0
    lr: 5e-3
    batch_size: 32
    max_epochs: 9
    # The loss on the file's own spellings rises as the model learns random ones, and would pick an early checkpoint.
    augment_splits: [train, val]
    sample_count: 1000
    sample_length: 128
    augment:
      - {_target_: runner.data.transforms.smiles.randomize_smiles, copies: 1}
