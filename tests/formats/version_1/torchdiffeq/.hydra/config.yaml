duration: 0.8
sample_time: 0.02
seed: 0
engine: torchdiffeq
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
  _target_: rnn_track.systems.MackeyGlass
  gain: 2.0
  power: 9.65
  decay: 1.0
  delay:
    _target_: rnn_track.systems.delays.Constant
    lag: 0.2
  history: 0.5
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
      lags:
      - 0.5
      - 2
      present_units: 3
      past_units: 4
  decay: 0.0
  weights: 0.0
  centre: 0.0
  scale: auto
controller:
  _target_: rnn_track.control.Direct
  kp: 20.0
  ki: 0.0
  kd: 0.0
  filter_time: 0.01
law:
  _target_: rnn_track.control.Gradient
  gain: 100.0
  leakage: 0.0
  e_modification: 0.0
  radius: null
  dead_zone: 0.0
delay:
  _target_: rnn_track.systems.delays.Constant
  lag: 0.2
coupling: {}
disturbance: {}
amplitude: 1.0
lag: 0.2
start: 0.0
surface: 5.0
survey: 3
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
  plant:
    gain: 3.0
    decay: 0.5
failure:
  at: null
  fraction: 0.3
solver:
  method: rk4
  step_size: 0.02
  max_delay: null
  max_steps: null
trainer:
  mode: online
ensemble:
  size: 1
  spread: 0.1
  blow_up: 1000.0
  threads: null
