# Online identification, without control: x̂˙ = f̂(x) + Gu + kp (x − x̂).
_target_: rnn_track.control.Identifier
kp: 20.0
excitation: null # the input u: null, or a signal such as ${reference}
