defaults:
  - /plant/static@_here_
