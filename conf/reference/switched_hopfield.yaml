defaults:
  - /plant/switched_hopfield@_here_
