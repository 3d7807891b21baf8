# @package _global_
# Periodic impulses synchronize two chaotic delayed Hopfield networks. See docs/impulsive.md.
defaults:
  - override /plant: hopfield
  - override /reference: hopfield
  - override /controller: impulsive
  - override /law: frozen

duration: 20.0
start: 10.0
plant:
  history: [-1.0, 2.0]
