# Cascaded Tanks (Schoukens, Mattsson, Wigren, Noël), as split by nonlinearbenchmark.org.
defaults:
  - log
  - _self_

root: ???
path: dataBenchmark.csv
input: uEst
output: yEst
dt: 4.0
test:
  - {name: validation, input: uVal, output: yVal}
warmup: 50
