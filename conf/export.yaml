# If only these keys are set, the run's config is used. Those of `train` apply too: docs/export.md.
defaults:
  - train
  - _self_

run: null # the directory of the finished run that supplies the initial weights; null is an untrained network
out: null # the output directory; null is this command's run directory
dt: null # the device's sample time; null is the run's, or 0.001 if its control was continuous
real: double # double | float
name: controller # the stem of the file names, and the prefix of every identifier
max_delay: null # upper bound on time-varying delays; null is the run's sampling.max_delay

hydra:
  job:
    name: export
