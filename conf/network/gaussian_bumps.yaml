# A quadratic, and additive Gaussians whose centres an offline fit can train.
_target_: rnn_track.networks.Model
features:
  universal:
    _target_: rnn_track.networks.universal
    lags: [0.5, 1.0, 1.5, 2.0, 2.5, 3.0] # [] if the plant has no delay
    present_units: 30
    past_units: 96
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto
