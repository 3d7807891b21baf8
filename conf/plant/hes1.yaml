# The Hes1 gene, which represses itself after a delay. Time is in minutes.
_target_: rnn_track.systems.Hes1
threshold: 100.0
hill: 5.0
decay: 0.03
delay: 18.5
volume: null # molecules per unit; a number adds Langevin noise, which needs solver=euler
history: [3.0, 100.0]
