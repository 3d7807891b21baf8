# Ljung's hair dryer, from DaISy (De Moor), split in halves.
defaults:
  - log
  - _self_

root: ???
path: dryer.dat
input: 0
output: 1
dt: 0.08
rows: [0, 500]
test:
  - {rows: [500, null]}
