# @package _global_
# From input columns, or clips, to a text: data=seq2seq data.path=pairs.csv data.text=question data.target=answer
# See docs/answers.md.
defaults:
  - _table
  - _self_
  - override /tokenizer: char

data:
  _target_: runner.data.parsers.${when:data.audio,null,table.Table,clips.Audio}
  name: seq2seq
  task: seq2seq
  drop_blank: true
  how_to_get: Give your file, as in data.path=pairs.csv.
  audio: null  # A column of clips, in place of data.text. It and the next three keys are as under data=audio.
  clips: null
  duration: null
  max_unusable: null
  suggested:
    lowercase: false
    max_length: ${when:data.audio,null,512,null}
    batch_size: ${when:model.name,null,32,16}  # the first value is for a model that starts from nothing
    max_epochs: ${when:model.name,null,10,auto}
    pretrained_lr: auto
    embedding: 64
    hidden: 64
    lr: 5e-3
    dropout: 0.1
