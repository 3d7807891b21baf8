# @package _global_
# Chua's circuit tracks sines. Its equation is unknown to the controller.
defaults:
  - override /plant: chua
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 100.0
amplitude: 1.5
plant:
  history: 0.75
change:
  plant: {alpha: 10.0, beta: 20.0}
