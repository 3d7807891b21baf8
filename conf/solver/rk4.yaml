# Fixed steps of order 4.
method: rk4
step_size: 1.0e-3
max_delay: null
max_steps: null # a run stops if its projected step count exceeds this; null is about an hour
