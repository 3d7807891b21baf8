defaults:
  - /plant/hopfield@_here_
