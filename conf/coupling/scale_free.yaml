# `graph` may be any networkx generator. A random one takes its seed from `seed`.
_target_: rnn_track.systems.Coupling
graph: {_target_: networkx.barabasi_albert_graph, n: 16, m: 2}
strength: 1.0
inner: null # Γ; null is the identity
delay: null # a constant delay, or ${delay}
delay_own: false # delay xᵢ as well as xⱼ
