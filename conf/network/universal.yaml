# Chebyshev features for a plant of unknown form and delay. See docs/networks.md.
_target_: rnn_track.networks.Model
features:
  universal:
    _target_: rnn_track.networks.Chebyshev
    lags: [0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0] # [] if the plant has no delay
    present_units: 44
    past_units: 112
decay: 0.0
weights: 0.0
centre: 0.0
scale: auto
