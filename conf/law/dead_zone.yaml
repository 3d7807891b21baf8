# The gradient law, driven only by the part of |e| that exceeds dead_zone.
defaults:
  - gradient
  - _self_

dead_zone: 0.01
radius: 1000.0 # the proof needs it with lyapunov and with ki or kd
