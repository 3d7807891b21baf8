defaults:
  - /plant/pendulum@_here_
