# @package _global_
# The network learns the Lorenz equations by watching, with no control.
defaults:
  - override /plant: lorenz
  - override /network: polynomial
  - override /controller: identifier
  - override /law: composite

duration: 100.0
change:
  plant: {sigma: 14.0, rho: 35.0}
