_target_: runner.training.loggers.Wandb
project: ${oc.env:WANDB_PROJECT,runner}
entity: null
group: null  # null: a sweep's folder name
tags: []
mode: auto  # online if you are logged in, else offline
dir: null  # null: the sweep's folder, else the run's
save_model: false  # upload model/ as an artifact
connect_timeout_s: 20  # then the run is logged offline
upload_timeout_s: 60  # at the end of a run; what is left stays on disk, for wandb sync
