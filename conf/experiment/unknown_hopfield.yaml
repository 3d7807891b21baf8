# @package _global_
# A chaotic delayed Hopfield network tracks sines. Its equation is unknown to the controller.
defaults:
  - override /plant: hopfield
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 100.0
amplitude: 1.0
plant:
  history: 0.5
change:
  plant: {weight: [[1.0, 0.5], [-3.0, 4.0]]}
