defaults:
  - _self_
  - hydra: default
  - plant: hopfield
  - reference: sines
  - network: hopfield
  - controller: lyapunov
  - law: gradient
  - delay: constant
  - coupling: none
  - disturbance: none
  - loop: default
  - solver: dopri5
  - trainer: online
  - ensemble: default
  - version
  - experiment: chaotic_network # last, so that it can override any of the above

duration: 40.0 # seconds of plant time
sample_time: 0.01 # spacing of the saved trajectory; the solver chooses its own steps
seed: 0
engine: auto # auto | native | torchdiffeq
device: cpu # cpu | cuda; a GPU is meant for large ensembles
pretrained: null # start from the network of this run directory or checkpoint
resume: null # the directory of a run to resume, in place. See docs/runs.md
checkpoint_every: 30.0 # seconds of wall time between checkpoints
figures: true
save_weights: true # in trajectory.npz, where they can be most of its size
sampling: # sampled control, with a zero-order hold. See docs/sampled.md
  dt: null # the controller's sample time; null is continuous control
  latency: 0.0 # delay from a measurement until its input reaches the plant
  quantum: 0.0 # quantization step of the measurements
  substeps: 2 # Runge–Kutta steps of the plant per sample
  max_delay: null # upper bound on time-varying delays; constant delays need none
  sensor_range: null # [low, high]; a sample with a measurement outside it is skipped

hydra:
  job:
    name: ${hydra.runtime.choices.experiment}
