defaults:
  - /plant/repressilator@_here_
