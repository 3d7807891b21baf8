defaults:
  - /plant/fractional_hopfield@_here_
