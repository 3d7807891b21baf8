duration: 0.5
sample_time: 0.02
seed: 0
engine: auto
device: cpu
pretrained: null
resume: null
checkpoint_every: 30.0
figures: false
save_weights: true
sampling:
  dt: null
  latency: 0.0
  quantum: 0.0
  substeps: 2
  max_delay: null
  sensor_range: null
plant:
  _target_: plant.py:Leak
  history: null
reference:
  _target_: rnn_track.systems.Sines
  amplitude: 1.0
  frequency:
  - 1.0
  - 1.7
  - 2.3
  offset: 0.0
  ratios:
  - 1.0
  - 0.37
  shares:
  - 1.0
  - 0.5
  phases:
  - 0.0
  - 1.0
network:
  _target_: rnn_track.networks.Model
  features:
    universal:
      _target_: rnn_track.networks.universal
      lags: []
      present_units: 3
      past_units: 96
  decay: 0.0
  weights: 0.0
  centre: 0.0
  scale: auto
controller:
  _target_: rnn_track.control.Direct
  kp: 20.0
  ki: 0.0
  kd: 0.01
  filter_time: 0.01
law:
  _target_: rnn_track.control.Composite
  gain: 50
  leakage: 0.5
  trust: 100.0
  covariance: 1000.0
  forgetting: auto
  drift: 0.001
  bandwidth: 20.0
  ridge: 0.002
  radius: 1000000.0
delay:
  _target_: rnn_track.systems.delays.Constant
  lag: 1.0
coupling: {}
disturbance: {}
amplitude: 1.0
lag: 1.0
start: 0.0
surface: 5.0
survey: 100.0
diagnose: true
input:
  gain: 1.0
  limit: null
noise:
  percent: 0.0
  std: null
  interval: 0.01
pinning:
  nodes: null
  fraction: null
  by: degree
change:
  at: null
  plant: {}
failure:
  at: null
  fraction: 0.3
solver:
  method: dopri5
  rtol: 1.0e-07
  atol: 1.0e-09
  max_delay: null
  max_steps: null
trainer:
  mode: online
ensemble:
  size: 1
  spread: 0.1
  blow_up: 1000.0
  threads: null
