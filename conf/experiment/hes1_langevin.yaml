# @package _global_
# hes1 with the chemical Langevin noise of a low molecule count.
defaults:
  - hes1
  - _self_
  - override /solver: euler

reference:
  volume: 10.0
