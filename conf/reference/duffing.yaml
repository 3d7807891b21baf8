defaults:
  - /plant/duffing@_here_
