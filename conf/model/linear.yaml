# A continuous-time state-space model with dead time. null is selected from the data.
_target_: rnn_track.sysid.fit_linear
order: null # states
dead_time: null # in the log's unit of time: one number, or one for each input
