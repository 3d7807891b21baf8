# Three genes that repress one another in a ring.
_target_: rnn_track.systems.Repressilator
alpha: 500.0
leak: 0.5
beta: 5.0
hill: 2.0
volume: null # molecules per unit; a number adds Langevin noise, which needs solver=euler
history: [10.0, 20.0, 60.0, 10.0, 20.0, 60.0]
