# Ŵ˙ = gain · e φᵀ − e_modification · |e| Ŵ
defaults:
  - gradient
  - _self_

e_modification: 0.1
