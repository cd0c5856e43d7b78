# @package _global_
# Solubility from SMILES (Delaney's ESOL): experiment=esol data.path=esol.csv. Add refresh=never to go without new spellings.
defaults:
  - override /data: smiles
  - override /model: gru
  - _self_

data:
  name: esol
  target: measured log solubility in mols per litre
  task: regression
  hub: null
  fallback: error
  sample: null
  how_to_get: Give MoleculeNet's delaney-processed.csv as data.path.
  suggested:
    hidden: 64
    layers: 1
    dropout: 0.1
    batch_size: 32
    max_epochs: 80
    augment_splits: [train]
    check_val_every_n_epoch: 4
