# diffusivity · Γ ∂²x/∂z², with a node at each grid point. A fine grid needs solver.method=radau.
_target_: rnn_track.systems.Diffusion
points: 16
length: 1.0
diffusivity: 0.05
boundary: dirichlet # dirichlet | neumann
inner: null # Γ; null is the identity
