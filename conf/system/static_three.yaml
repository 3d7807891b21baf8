# A delayed static network. See docs/stability.md for its delay margin.
defaults:
  - static
  - _self_

decay: [7.3458, 6.9987, 5.5949]
slope: [0.3680, 0.1795, 0.2876]
weight:
  - [13.6014, -2.9616, -0.6936]
  - [7.4736, 21.6810, 3.2100]
  - [0.7920, -2.6334, -20.1300]
