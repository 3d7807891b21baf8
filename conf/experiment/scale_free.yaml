# @package _global_
# small_world on a scale-free graph, where pinning a few hubs is sufficient.
defaults:
  - small_world
  - _self_
  - override /coupling: scale_free

pinning:
  fraction: 0.05
  by: degree
