# ẋ = matrix x + delayed_matrix x(t − τ) + distributed_matrix · mean of x
_target_: rnn_track.stability.linear
matrix: null
delayed_matrix: null # one matrix, or a list of them with a list of delays
delay: null
distributed_matrix: null
window: null
