# Stable for h < 6.17258.
defaults:
  - linear
  - _self_

matrix: [[-2.0, 0.0], [0.0, -0.9]]
delayed_matrix: [[-1.0, 0.0], [-1.0, -1.0]]
