# @package _global_
# Lorenz and Chen nodes on a small-world graph, with a delay per edge, track a copy of that network.
# Only the pinned nodes are controlled, and they learn their own dynamics.
defaults:
  - override /plant: lorenz_chen
  - override /reference: lorenz_chen
  - override /coupling: small_world
  - override /network: polynomial
  - override /controller: direct
  - override /law: gradient

nodes: 1000
duration: 20.0
start: 4.0
sample_time: 0.05
save_weights: false
coupling:
  graph: {n: "${nodes}"}
  strength: 10.0
  delay: {_target_: rnn_track.systems.coupling.PerEdge, shortest: 0.01, longest: 0.04, levels: 4}
plant:
  history: [1.0, 1.0, 20.0]
pinning:
  fraction: 0.3
  by: random # by degree, ring segments without a shortcut would have no pinned node
network:
  scale: 20.0
controller:
  kp: 100.0
law:
  gain: 3000.0
solver:
  rtol: 1.0e-6
  atol: 1.0e-6
