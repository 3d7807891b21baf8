defaults:
  - /plant/cohen_grossberg@_here_
