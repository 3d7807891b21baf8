# @package _global_
# A tank whose dead time equals its time constant follows sines. Only its level is measured.
# The controller's model is identified from a step test first. See docs/dead-time.md.
defaults:
  - override /plant: null
  - override /network: null
  - override /controller: null
  - override /law: null

duration: 200.0
sample_time: 0.1 # the controller's too
reference:
  amplitude: 0.4
  frequency: 0.3
  offset: 1.0
noise:
  std: 0.01
trial:
  plant: # a module, or the model.pt of an identify run
    _target_: rnn_track.systems.tank.Tank
    dead_time: 1.0
    valve_time: 0.2
  limits: [0.0, 1.0]
  idle: 0.5 # the input under which the plant starts at rest
  quantum: 0.0 # readings are rounded to a multiple of this
  substeps: 2
  control: predictive # predictive | pid
  model: null # the controller's: a model.pt or its run; null identifies one from a step test
  step_test: {samples: 1500, hold: 2.0}
  fit: {order: 2, units: 4, members: 1, effort: 0.3}
  predictive: {horizon: null, response: null, learning: 0.1, smoothing: 0.01, sensor_range: null}
  pid: # the ranges in which its gains are tuned
    kp: [0.01, 10.0]
    ki: [0.01, 10.0]
    kd: [0.001, 10.0]
    filter_time: [0.001, 10.0]
