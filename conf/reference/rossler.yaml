defaults:
  - /plant/rossler@_here_
