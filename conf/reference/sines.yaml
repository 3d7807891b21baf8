# rᵢ = offset + amplitude Σₖ sharesₖ sin(ratiosₖ frequencyᵢ t + phasesₖ)
_target_: rnn_track.systems.Sines
amplitude: ${amplitude}
frequency: [1.0, 1.7, 2.3]
offset: 0.0
ratios: [1.0, 0.37]
shares: [1.0, 0.5]
phases: [0.0, 1.0]
