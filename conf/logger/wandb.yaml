_target_: runner.training.loggers.Wandb
project: ${oc.env:WANDB_PROJECT,runner}  # The W&B project.
entity: null  # The W&B team or user.
group: null  # The W&B group. By default it is the sweep folder's name.
tags: []  # The run's W&B tags, beside those of `WANDB_TAGS`.
mode: auto  # `online` or `offline`. `auto` follows `WANDB_MODE`, or is online if you are logged in.
dir: null  # Where `wandb/` goes. By default it is in the sweep's or the run's folder.
upload_text: false  # Let the data's text go to the logger: the worst rows, outputs, samples, the console, errors and a model's vocabulary.
save_model: false  # Upload `model/` as an artifact. Without `upload_text`, only its weights.
connect_timeout_s: 20  # After waiting this long for the server, log offline.
upload_timeout_s: 60  # How long a run's end waits for uploads. A model gets 2 seconds more for each MB.
