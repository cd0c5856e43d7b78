# @package _global_
# Your own clips and transcripts: data=audio data.path=clips.tsv. See docs/speech.md.
defaults:
  - _table
  - _self_
  - override /tokenizer: char

data:
  _target_: runner.data.audio.source.Audio
  name: audio
  task: ctc  # or seq2seq, for a model with a decoder such as Whisper
  how_to_get: Give a table of paths and transcripts, or a hub id, as in data.path=clips.tsv.
  audio: null  # the column of clips; null: one called audio, path, file or the like
  target: null  # null: one called sentence, transcript, transcription or text
  clips: null  # the folder that paths start from; null: the table's, or clips/ beside it
  duration: null  # a column of seconds, which spares opening every file at the start
  max_unusable: 0.1  # past this share of missing, empty, corrupt or too short clips, the run stops
  sample_rate: ${suggested:sample_rate,null}  # null: 16000, or a pretrained model's own
  mel_bins: ${suggested:mel_bins,null}  # null: 80, or a pretrained model's own
  normalize:
    case: auto  # lower, unless a pretrained vocabulary is in capitals; or lower, upper, keep
    punctuation: remove  # all but the apostrophes of words; or keep
    keep: ""  # marks that stay all the same
    replace: {}  # {old: new}, before the rest
    language: null  # for the case of i; null: told from the data
  suggested:
    pretrained_tokenizer: runner.data.${when:data.task,seq2seq,encoders.subwords.Pretrained,audio.alphabet.Alphabet}
    pretrained_tokenizers: [pretrained, char, bpe]
    lowercase: false
    max_length: null
    batch_size: 16
    hidden: 128
    layers: 2
    dropout: 0.1
    lr: 3e-3
    pretrained_lr: ${when:data.task,seq2seq,auto,5e-5}
    augment:
      - {_target_: runner.data.transforms.audio.change_speed, low: 0.9, high: 1.1}
      - {_target_: runner.data.transforms.audio.add_noise, p: 0.5, low_db: 15, high_db: 40}
    batch_augment:
      - {_target_: runner.data.transforms.audio.spec_augment}
