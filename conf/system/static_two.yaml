# A static network without delay. Some member is unstable once the gain exceeds 2.
defaults:
  - static
  - _self_

decay: [2.0, 1.0]
slope: [1.0, 0.5]
weight: [[1.0, -2.0], [2.29, 0.5]]
delay: 0.0
gain: 1.7
