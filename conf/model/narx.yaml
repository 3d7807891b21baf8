# A perceptron whose regressors are past inputs and outputs.
_target_: rnn_track.sysid.fit_narx
lags: null # the regressor order of each signal; null selects it from the data
units: 8
