defaults:
  - /plant/lorenz@_here_
