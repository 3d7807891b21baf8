# @package _global_
# A helicopter with an unknown payload follows sines under PID, within its voltage limits.
defaults:
  - override /plant: helicopter
  - override /network: universal
  - override /controller: pid
  - override /law: composite

duration: 60.0
amplitude: 0.3
change:
  plant: {payload: 0.0}
