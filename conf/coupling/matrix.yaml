# cᵢⱼ is the coupling weight from node j to node i.
_target_: rnn_track.systems.Coupling
matrix: [[0, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 1], [1, 0, 1, 0]]
strength: 1.0
inner: null # Γ; null is the identity
delay: null # a constant delay, or ${delay}
delay_own: false # delay xᵢ as well as xⱼ
