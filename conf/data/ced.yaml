# Coupled electric drives (Wigren, Schoukens), as split by nonlinearbenchmark.org.
defaults:
  - log
  - _self_

root: ???
path: DATAUNIF.csv
input: u11
output: z11
dt: 0.02
train:
  - {name: low, rows: [0, 400]}
  - {name: high, rows: [0, 400], input: u12, output: z12}
test:
  - {name: low, rows: [400, null]}
  - {name: high, rows: [400, null], input: u12, output: z12}
warmup: 10
