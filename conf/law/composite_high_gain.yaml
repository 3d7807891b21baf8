# `composite` for an identifier or an ideal actuator. Its delay margin is small: see docs/laws.md.
defaults:
  - composite
  - _self_

gain: 100.0
covariance: 1000.0
