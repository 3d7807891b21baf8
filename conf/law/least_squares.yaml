# Rate-limited least squares on the plant, its input gain and its first-order actuator lag.
# See docs/feedforward.md.
_target_: rnn_track.control.LeastSquares
gain: 50.0 # the initial covariance of each weight
drift: 5.0e-8 # a higher value follows a changing plant faster, and forgets faster
ridge: 0.2 # the weight of the prior on the input gain and the first-order lag
backoff: 100.0 # how much an oscillating error slows the applied model
bandwidth: null # ω, which scales every rate of the adaptation law; null is controller.kp
radius: 1.0e+9 # bounds each applied weight
