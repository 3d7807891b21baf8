# @package _global_
# chaotic_network with PID terms.
defaults:
  - chaotic_network
  - _self_
  - override /controller: pid
