# @package _global_
# repressilator with the chemical Langevin noise of a low molecule count.
defaults:
  - repressilator
  - _self_
  - override /solver: euler

reference:
  volume: 10.0
