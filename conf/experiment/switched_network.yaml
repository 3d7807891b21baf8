# @package _global_
# A switched Hopfield network tracks sines. The controller knows neither its modes nor its schedule.
defaults:
  - override /plant: switched_hopfield
  - override /network: hopfield
  - override /controller: direct
  - override /law: gradient

duration: 40.0
