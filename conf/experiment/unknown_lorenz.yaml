# @package _global_
# The Lorenz system tracks sines. Its equation is unknown to the controller.
defaults:
  - override /plant: lorenz
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 100.0
amplitude: 10.0
plant:
  history: 5.0
change:
  plant: {sigma: 14.0, rho: 35.0}
