# @package _global_
# A tag for each word, from CoNLL, CoNLL-U or list columns: data=tagging data.path=my_corpus/. See docs/tagging.md.
defaults:
  - _table
  - _self_
  - override /tokenizer: backoff

data:
  _target_: runner.data.parsers.tagged.TaggedSentences
  name: tagging
  task: tagging
  text: tokens  # In CoNLL this means the first column, and in CoNLL-U `form`.
  target: tags  # In CoNLL this means the last column, and in CoNLL-U `upos`.
  how_to_get: Give a CoNLL file, or a folder of them, as in data.path=train.conll.
  suggested:
    lowercase: false
    ngrams: null
    embedding: 64
    hidden: 128
    batch_size: 32
    lr: 7e-3
    max_epochs: 6
    pretrained_epochs: auto
    pretrained_steps: 50
    pretrained_lr: 1e-4
    augment: []
    batch_augment:
      - {_target_: runner.data.transforms.batches.mask_tokens}
