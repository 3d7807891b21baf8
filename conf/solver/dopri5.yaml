# Adaptive steps of order 5.
method: dopri5
rtol: 1.0e-7
atol: 1.0e-9
max_delay: null # bounds the memory of delays that depend on time or state
max_steps: null # a run on course for more ends early; null is about an hour's work
