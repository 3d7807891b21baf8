# @package _global_
# An unknown Lorenz system synchronizes with a Chen system.
defaults:
  - override /plant: lorenz
  - override /reference: chen
  - override /network: polynomial
  - override /controller: direct
  - override /law: composite_high_gain

duration: 100.0
start: 2.0
change:
  plant: {sigma: 14.0, rho: 35.0}
