defaults:
  - /plant/chua@_here_
