# A log as the plant, for experiment=replay. It has no control input. See docs/logs.md.
_target_: rnn_track.sysid.replay.Replay
path: ???
input: []
output: ???
time: null
dt: null
rows: null
duration: ${duration} # the whole log is replayed over this time
