defaults:
  - /plant/memristive_hopfield@_here_
