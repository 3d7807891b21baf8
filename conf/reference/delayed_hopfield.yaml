defaults:
  - /plant/delayed_hopfield@_here_
