# Shared by every entry point: list `- hydra: default` in its defaults.
defaults:
  - override job_logging: none

run:
  dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_${hydra.job.name}
sweep:
  dir: runs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
  subdir: ${hydra.job.num}

callbacks:
  sweep_table: {_target_: rnn_track.cli.SweepTable}

# rnn_track.cli saves the config itself, after checking that the directory holds no other run.
output_subdir: null
