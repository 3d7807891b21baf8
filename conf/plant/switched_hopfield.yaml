# Two delayed Hopfield networks that alternate. See docs/switched.md.
_target_: rnn_track.systems.Switched
modes:
  - _target_: rnn_track.networks.Hopfield
    weight: [[2.0, -0.1], [-5.0, 3.0]]
    delayed_weight: [[-1.5, -0.1], [-0.2, -2.5]]
    delay: ${delay}
  - _target_: rnn_track.networks.Hopfield
    weight: [[1.0, 0.5], [-3.0, 4.0]]
    delayed_weight: [[-2.0, 0.3], [0.4, -1.5]]
    delay: ${delay}
dwell_time: 5.0
sequence: [0, 1] # the mode indices of one cycle
history: 0.5
