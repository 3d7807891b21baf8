# python -m rnn_track.certify. See docs/stability.md.
defaults:
  - hydra: default
  - system: four_neurons
  - _self_

checkpoint: null # a training run or its checkpoint, whose learned network replaces `system`
check: null # a saved certificate.npz to verify, instead of a search

delay:
  rate: null # bound on |τ̇|: 0 is constant, inf is any signal, null is the network's own or else 0
  min: 0.0 # the shortest delay that the certificate covers
  max: null # upper bound of the search; null is 1000 time constants
  at: null # test the delays up to this value, without a search

decay_rate: false # also bound the decay rate, at delay.at or the network's own delay
disturbance_gain: false # also bound the L₂ gain from a disturbance to the state, at the same delay

order: null # Legendre moments of the functional; null selects by system size
functional: auto # auto, plain, knots, full, or m_matrix for that test alone
lmi_solver: structured # solver of the linear matrix inequalities; or one of cvxpy, such as clarabel or scs
tolerance: null # relative width at which a search stops; null is 5e-4, or 0.01 above 8 neurons
simulate: true # simulate sawtooth delays for the unstable bound, and simulate a pinned network

pinning: # for a system that is a graph
  equilibrium: 0.0
  metric: null # Q; null is the identity
  nodes: null # zero-based indices of the pinned nodes; null selects a minimal set
  margin: 1.0
  duration: 5.0 # of the simulation
