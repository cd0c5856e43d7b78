_target_: runner.models.options.pretrained
name: null  # a hub id or a folder
revision: null
dropout: null  # null: the model's own
head: auto  # the architecture's own, and the checkpoint's where it fits; new: never the checkpoint's; null: runner's
pooling: null  # setting this or head_hidden also gives runner's head, which pools by mean unless told
head_hidden: null
freeze: null  # a number of layers, which takes the embeddings too; or names, as in [embeddings, layer.0]
lora:  # needs the extra `lora`
  rank: null  # null: all weights are trained
  alpha: null  # null: twice the rank
  dropout: 0.0
  targets: null  # names of layers; null: every linear layer of the blocks
gradient_checkpointing: false  # less memory, for a second forward pass
dtype: float32  # of the network's weights; or bfloat16
adapter: null  # speech: a last layer that halves the steps; null: the model's own, and yes for an untaught Wav2Vec2-BERT
freeze_front: false  # speech: do not train the layers below the transformer
mask_time_prob: null  # speech: the share of steps that the model itself hides in training; null: its own
language: null  # Whisper: the code of the spoken language, such as en
task: null  # Whisper: transcribe, or translate into English; null: transcribe
requires:
  tokenizer: ${suggested:pretrained_tokenizers,pretrained}
suggested:
  lr: ${when:model.lora.rank,null,${suggested:pretrained_lr,5e-5},5e-4}
  max_epochs: ${suggested:pretrained_epochs,${oc.select:data.suggested.max_epochs,auto}}
  auto_steps: ${suggested:pretrained_steps,70}
  sample_rate: null
  mel_bins: null
