# @package _global_
# Four coupled delayed Hopfield nodes with unknown weights track a Lorenz–Chen network.
defaults:
  - override /plant: delayed_hopfield
  - override /reference: lorenz_chen
  - override /coupling: edges
  - override /network: delayed_hopfield
  - override /controller: lyapunov
  - override /law: gradient

duration: 40.0
start: 2.0
plant:
  history: [[10.0, 0.0, 10.0], [20.0, 20.0, -10.0], [20.0, 20.0, -10.0], [20.0, 20.0, -10.0]]
change:
  plant:
    delayed_weight: [[2.0, 1.0, 0.0], [-4.0, 3.0, 1.0], [1.0, 2.0, 2.0]]
