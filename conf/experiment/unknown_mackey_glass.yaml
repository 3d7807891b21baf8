# @package _global_
# The Mackey–Glass system tracks sines. Its equation is unknown to the controller.
defaults:
  - override /plant: mackey_glass
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 100.0
amplitude: 1.0
lag: 2.0
plant:
  history: 0.5
change:
  plant: {gain: 3.0, decay: 0.5}
