# Chua's circuit. The diode has the slope `inner` within ±1, and `outer` beyond.
_target_: rnn_track.systems.Chua
alpha: 15.6
beta: 28.0
inner: -0.14285714285714285
outer: 0.2857142857142857
history: [0.1, 0.0, 0.0]
