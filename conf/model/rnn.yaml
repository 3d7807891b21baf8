# Continuous-time recurrent networks with hidden states and dead time. null is selected from the data.
_target_: rnn_track.sysid.fit_rnn
order: null # states
units: null # hidden units
dead_time: null # in the log's unit of time: one number, or one for each input
members: 7 # the maximum number of networks in the committee
effort: 1.0 # scales the number of initializations and optimizer steps
