# The Temperature Control Lab's two-heater log (Hedengren, APMonitor).
defaults:
  - log
  - _self_

root: ???
path: data.txt
input: [Heater 1, Heater 2]
output: [Temperature 1, Temperature 2]
time: 0
rows: [0, 400]
test:
  - {rows: [400, null]}
