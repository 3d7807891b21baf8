defaults:
  - /plant/van_der_pol@_here_
