# Adaptive steps of order 5.
method: dopri5
rtol: 1.0e-7
atol: 1.0e-9
max_delay: null # upper bound on time-varying and state-dependent delays, which bounds the stored history
max_steps: null # a run stops if its projected step count exceeds this; null is about an hour
