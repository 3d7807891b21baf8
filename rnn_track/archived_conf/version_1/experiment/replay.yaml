# @package _global_
# The online identifier learns from a log: add plant.path, plant.input, plant.output and plant.time.
defaults:
  - override /plant: log
  - override /network: linear
  - override /controller: identifier
  - override /law: composite

duration: 100.0
survey: ${duration}
controller:
  excitation:
    _target_: rnn_track.sysid.replay.input_rates
    plant: ${plant}
