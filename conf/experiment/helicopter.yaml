# @package _global_
# A helicopter with an unknown payload tracks sines, under actuator saturation.
defaults:
  - override /plant: helicopter
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 60.0
amplitude: 0.3
change:
  plant: {payload: 0.0}
