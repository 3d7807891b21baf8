defaults:
  - /plant/hes1@_here_
