# Every setting of `train` applies, to all methods. See docs/comparison.md.
defaults:
  - train
  - override experiment: unknown_lorenz
  - override trainer: offline
  - _self_

seeds: 5 # the number of seeds, starting at `seed`
# Also: online_gradient, offline, offline_integral, offline_then_online
methods: [pi, pid, adrc, l1, online_composite, online_least_squares]
conditions: [hardware] # pid, adrc and l1 are tuned under these, and every method is tested
rounds: 30 # of the search for adrc and l1; pid gets twice as many
population: 12 # trials in each round
figures: false # of each single run
save_weights: false

change:
  at: halfway # or a time; null disables the plant change

trainer:
  enable_progress_bar: false

hydra:
  job:
    name: compare_${hydra.runtime.choices.experiment}
