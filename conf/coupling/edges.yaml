# Rows [i, j, cᵢⱼ], with zero-based node indices.
_target_: rnn_track.systems.Coupling
edges: [[0, 1, 1.3], [0, 2, 2.7], [0, 3, 1.0], [1, 3, 2.1], [2, 3, 1.5]]
directed: false
strength: 1.0
inner: null # Γ; null is the identity
delay: null # a constant delay, or ${delay}
delay_own: false # delay xᵢ as well as xⱼ
