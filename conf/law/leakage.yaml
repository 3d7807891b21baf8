# Ŵ˙ = gain · e φᵀ − leakage · Ŵ
defaults:
  - gradient
  - _self_

leakage: 0.05
