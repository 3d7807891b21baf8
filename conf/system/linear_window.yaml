# Unstable without delay, and stable for 0.100168 < h < 1.71785.
defaults:
  - linear
  - _self_

matrix: [[0.0, 1.0], [-2.0, 0.1]]
delayed_matrix: [[0.0, 0.0], [1.0, 0.0]]
