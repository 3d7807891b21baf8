# Silverbox (Wigren, Schoukens), as split by nonlinearbenchmark.org.
defaults:
  - log
  - _self_

root: ???
path: SNLS80mV.csv
input: V1
output: V2
dt: 0.00163840419 # 1/610.35 s
rows: [40650, 105712]
test:
  - {name: multisine, rows: [105712, 127400]}
  - {name: arrow, rows: [100, 40575]}
  - {name: arrow without extrapolation, rows: [100, 32100]}
warmup: 50
