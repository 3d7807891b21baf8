# @package _global_
# A reaction–diffusion Hopfield network with unknown weights synchronizes with another one.
# See docs/reaction-diffusion.md.
defaults:
  - override /plant: hopfield
  - override /reference: hopfield
  - override /coupling: diffusion
  - override /network: hopfield
  - override /controller: lyapunov
  - override /law: gradient

duration: 20.0
sample_time: 0.05
start: 2.0
diagnose: false # V integrates |e|² over all points, so its state would make the Jacobian dense
solver:
  method: radau
coupling:
  points: 128
plant:
  history: [-1.0, 2.0]
