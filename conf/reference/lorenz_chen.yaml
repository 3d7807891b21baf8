defaults:
  - /plant/lorenz_chen@_here_
