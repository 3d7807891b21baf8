# ẋ = d(x) ⊙ (the right-hand side of hopfield), with low ≤ d ≤ high
defaults:
  - hopfield
  - _self_

_target_: rnn_track.stability.cohen_grossberg
amplification: [1.0, 2.0]
damped: false # true: decay is only a lower bound on the slope of a nonlinear a(x)
