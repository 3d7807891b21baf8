defaults:
  - /plant/chen@_here_
