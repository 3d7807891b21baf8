# @package _global_
# A tank whose dead time equals its time constant tracks sines. Only its level is measured.
# The controller's model is identified from a step test first. See docs/dead-time.md.
defaults:
  - override /plant: null
  - override /network: null
  - override /controller: null
  - override /law: null

duration: 200.0
sample_time: 0.1 # also the controller's sample time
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
  idle: 0.5 # the input at whose equilibrium the plant starts
  quantum: 0.0 # quantization step of the measurements
  substeps: 2
  control: predictive # predictive (model predictive control) | pid
  model: null # the controller's model: a model.pt or its run directory; null identifies one from a step test
  step_test: {samples: 1500, hold: 2.0}
  fit: {order: 2, units: 4, members: 1, effort: 0.3}
  predictive: {horizon: null, response: null, learning: 0.1, smoothing: 0.01, sensor_range: null}
  pid: # the search range of each gain
    kp: [0.01, 10.0]
    ki: [0.01, 10.0]
    kd: [0.001, 10.0]
    filter_time: [0.001, 10.0]
