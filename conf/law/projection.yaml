# The gradient law, kept within ‖Ŵ‖ ≤ 1.1 · radius.
defaults:
  - gradient
  - _self_

radius: 1000.0
