# x ← x − gain · e at each multiple of interval, with u = 0 in between. It ignores `law`.
_target_: rnn_track.control.Impulsive
gain: 0.8
interval: 0.1
