# @package _global_
# One language of Mozilla's Common Voice: data=common_voice data.path=cv/tr. See docs/speech.md.
defaults:
  - audio
  - _self_

data:
  _target_: runner.data.parsers.common_voice.CommonVoice
  name: common_voice
  how_to_get: Download a language from commonvoice.mozilla.org, unpack it, and give the folder that holds clips/.
  audio: path
  target: sentence
  id: path
  group: client_id
  quoting: false
  suggested:
    max_epochs: 10
