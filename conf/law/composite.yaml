# Ŵ = S + F: least squares on the plant, plus a gradient term with leakage. See docs/laws.md.
_target_: rnn_track.control.Composite
gain: 10.0 # γ, of F
leakage: 0.5 # σ, of F
trust: 100.0 # ρ, the weight of the prediction error
covariance: 1.0 # p₀, the initial value and upper bound of P
forgetting: auto # α; costs m³ for m features. auto is 0.5 for a few features, and else 0
drift: 0.001 # q; costs m². A higher value follows changes faster, and is more sensitive to noise
bandwidth: 20.0 # ω, of the regressor's filters
ridge: 0.002 # prevents drift of S; acts only under noise, or on redundant features
radius: 1.0e+6 # leakage acts on S once ‖S‖ exceeds this
