# @package _global_
# Spoken digits, spelled out from nothing: experiment=digits data.path=fsdd. See docs/speech.md.
defaults:
  - override /data: audio
  - override /refresh: augment
  - _self_

data:
  name: fsdd
  how_to_get: Give a folder with the Free Spoken Digit Dataset in clips/, train.tsv and test.tsv, as data.path.
  audio: path
  target: sentence
  id: path
  suggested:
    sample_rate: 8000
    mel_bins: 40
    subsample: 3
    max_epochs: 40
    check_val_every_n_epoch: 2
