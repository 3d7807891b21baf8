# The columns of a log, from t = 0. See docs/logs.md; its other settings can be added with +.
_target_: rnn_track.sysid.replay.log_reference
path: ???
output: ??? # one column, or one for each component
time: null
dt: null
rows: null
smoothing: 0.0 # standard deviation of a Gaussian filter, in the log's unit of time
