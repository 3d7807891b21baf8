# @package _global_
# Online identification of the Lorenz equations, without control.
defaults:
  - override /plant: lorenz
  - override /network: polynomial
  - override /controller: identifier
  - override /law: composite_high_gain

duration: 100.0
change:
  plant: {sigma: 14.0, rho: 35.0}
