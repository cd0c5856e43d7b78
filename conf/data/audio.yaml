# @package _global_
# Your own clips and transcripts: data=audio data.path=clips.tsv. See docs/speech.md.
defaults:
  - _table
  - _self_
  - override /tokenizer: char

data:
  _target_: runner.data.parsers.clips.Audio
  name: audio
  task: ctc  # or seq2seq, for a model with a decoder such as Whisper
  how_to_get: Give a table of paths and transcripts, or a hub id, as in data.path=clips.tsv.
  audio: null  # The column of clips. By default it is `audio`, `path`, `file` or the like.
  target: null  # By default the transcripts are in `sentence`, `transcript`, `transcription` or `text`.
  clips: null  # The folder that the clips' paths start from. By default it is the table's, or `clips/` beside it.
  duration: null  # A column of seconds, which saves opening every clip at the start.
  max_unusable: 0.1  # Stop if more than this share of the clips cannot be used.
  # The model's sample rate. By default it is 16,000, or a pretrained model's own.
  sample_rate: ${suggested:sample_rate,null}
  mel_bins: ${suggested:mel_bins,null}  # The log-mel bands. By default there are 80, or a pretrained model's own.
  normalize:
    # The transcripts' case: `lower`, `upper` or `keep`. `auto` is lower, unless a pretrained vocabulary is in capitals.
    case: auto
    punctuation: remove  # `remove` drops all marks but the apostrophes in words. `keep` keeps them.
    keep: ""  # Marks that are never removed.
    replace: {}  # Replacements, as `{old: new}`, made first and only in the references.
    language: null  # `tr` or `az` lowercases I as in Turkish. By default this is detected.
  suggested:
    pretrained_tokenizer: runner.data.${when:data.task,seq2seq,tokenizers.subwords.Pretrained,audio.alphabet.Alphabet}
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
