# ẋ = −x(t − h) is stable for h < π/2.
defaults:
  - linear
  - _self_

matrix: [[0.0]]
delayed_matrix: [[-1.0]]
