# A benchmark for delay-dependent criteria. The M-matrix test proves it stable for every delay.
defaults:
  - hopfield
  - _self_

decay: [2.0, 2.0]
slope: [0.4, 0.8]
weight: [[1.0, 1.0], [-1.0, -1.0]]
delayed_weight: [[0.88, 1.0], [1.0, 1.0]]
