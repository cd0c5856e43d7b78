_target_: runner.models.options.pretrained
name: null  # A hub id or a folder.
revision: null  # The hub's branch, tag or commit. A run stays with the commit that it began with.
dropout: null  # By default the model keeps its own.
layerdrop: false  # Also skip whole layers at the rate of `dropout`, where the architecture can (LayerDrop).
head: auto  # `auto` keeps the checkpoint's head if it fits, `new` never does, and `null` uses runner's pooling head.
class_means: auto  # With few rows, start a sentence encoder's head from the means of the classes. `false` never does.
# Train a classifier on embeddings that are moved towards a wrong answer, by this share of their norm. `auto` is 0.05
# where the head starts from the class means, and else 0.
adversarial: auto
# Under a head that starts from the class means, train the checkpoint's top three layers at 8, 4 and 2 times `optim.lr`,
# unless LoRA is used. `false` never does.
boost_top_layers: auto
pooling: null  # Setting this or `head_hidden` also gives runner's head, which pools by the mean unless told otherwise.
head_hidden: null
# Do not train the embeddings and this many layers. Any model also takes names, as in `[embeddings,layer.0]`.
freeze: null
lora:
  rank: null  # Train only the head and LoRA adapters of this rank. It needs the extra `lora`.
  alpha: null  # LoRA's alpha. By default it is twice the rank.
  dropout: 0.0  # The adapters' dropout.
  targets: null  # The layers to adapt. By default the blocks' linear layers and experts, and of Mamba `in_proj`.
gradient_checkpointing: false  # Save memory by running each forward pass twice.
dtype: float32  # `bfloat16` halves the weights' memory but loses small updates, so use it with LoRA.
adapter: null  # For speech, add a layer that halves the frames. A Wav2Vec2-BERT without a CTC head gets it by default.
freeze_front: false  # For speech, do not train the layers below the transformer.
mask_time_prob: null  # For speech, the share of frames that the model hides in training.
language: null  # The spoken language for Whisper, such as `en`.
task: null  # Whisper's task: `transcribe` (the default) or `translate`.
requires:
  tokenizer: ${suggested:pretrained_tokenizers,pretrained}
suggested:
  lr: ${when:model.lora.rank,null,${suggested:pretrained_lr,5e-5},5e-4}
  max_epochs: ${suggested:pretrained_epochs,${oc.select:data.suggested.max_epochs,auto}}
  auto_steps: ${suggested:pretrained_steps,70}
  sample_rate: null
  mel_bins: null
