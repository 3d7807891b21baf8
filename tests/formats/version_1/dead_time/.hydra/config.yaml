duration: 10
sample_time: 0.1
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
reference:
  _target_: rnn_track.systems.Sines
  amplitude: 0.4
  frequency: 0.3
  offset: 1.0
  ratios:
  - 1.0
  - 0.37
  shares:
  - 1.0
  - 0.5
  phases:
  - 0.0
  - 1.0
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
  std: 0.01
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
trial:
  plant:
    _target_: rnn_track.systems.tank.Tank
    dead_time: 1.0
    valve_time: 0.2
  limits:
  - 0.0
  - 1.0
  idle: 0.5
  quantum: 0.0
  substeps: 2
  control: pid
  model: null
  step_test:
    samples: 1500
    hold: 2.0
  fit:
    order: 2
    units: 4
    members: 1
    effort: 0.3
  predictive:
    horizon: null
    response: null
    learning: 0.1
    smoothing: 0.01
    sensor_range: null
  pid:
    kp:
    - 0.3
    - 0.3001
    ki:
    - 0.2
    - 0.2001
