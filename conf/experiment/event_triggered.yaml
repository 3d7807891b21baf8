# @package _global_
# A delayed Hopfield network with unknown weights moves between set points, with a held input.
# See docs/event-triggered.md.
defaults:
  - override /plant: hopfield
  - override /reference: steps
  - override /network: hopfield
  - override /controller: direct
  - override /law: gradient

duration: 80.0
reference:
  times: [0.0, 5.0, 15.0, 25.0, 35.0, 45.0, 55.0, 65.0, 75.0]
  values: [0.0, 0.5, -0.3, 0.3, -0.5, 0.5, -0.3, 0.3, -0.5]
  rise: 0.5
trigger:
  threshold: 0.005
