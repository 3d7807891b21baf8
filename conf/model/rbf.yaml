# Radial basis functions on lagged inputs and outputs.
_target_: rnn_track.sysid.fit_rbf
lags: null # of each signal; null chooses them
units: 40
