defaults:
  - /plant/mackey_glass@_here_
