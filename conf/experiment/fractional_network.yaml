# @package _global_
# A fractional delayed Hopfield network with unknown weights synchronizes with another one, under
# fractional PID control. See docs/fractional-control.md.
defaults:
  - override /plant: fractional_hopfield
  - override /reference: fractional_hopfield
  - override /network: hopfield
  - override /controller: fractional_pid
  - override /law: fractional_gradient

duration: 40.0
plant:
  history: [-1.0, 2.0]
