# Record the plant, fit the network by backpropagation, then run. See docs/offline.md.
mode: offline
freeze: true # false lets the adaptation law continue from the fitted weights

data:
  duration: ${survey}
  sample_time: 0.005 # a solver step of the fit spans two samples
  excitation: 0.15 # the perturbation of the plant, as a fraction of the reference's standard deviation
  band: [0.5, 10.0] # of the excitation signal, in rad/s
  kp: 20.0 # of the PI controller that runs during the recording
  ki: 100.0

fit:
  learn: [weights, features] # any of weights, features, lags
  steps: 10 # per segment
  skip: 0.0 # the initial fraction of the recording, which serves only as history
  validation: 0.2 # the final fraction, which is the validation set
  batch_size: 128
  adam_epochs: 5
  learning_rate: 0.03
  lbfgs_iterations: 10 # per epoch
  patience: 5 # a stage stops after this many epochs without an improvement of 1 %
  ridge: 1.0e-6 # features weaker than this fraction of the total start at 0 and change slowly

# Every other key goes to Lightning's Trainer. Add one as +trainer.NAME=VALUE.
max_epochs: 40
accelerator: cpu
devices: 1
strategy: auto
enable_progress_bar: true
