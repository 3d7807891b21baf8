# Fixed Euler–Maruyama steps, for loops with Itô noise.
method: euler
step_size: 1.0e-4
max_delay: null
max_steps: null # a run stops if its projected step count exceeds this; null is about an hour
