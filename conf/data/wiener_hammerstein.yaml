# Wiener–Hammerstein (Schoukens, Suykens, Ljung), as split by nonlinearbenchmark.org.
defaults:
  - log
  - _self_

root: ???
path: WienerHammerBenchMark.mat
input: uBenchMark
output: yBenchMark
dt: 1.953125e-5 # 1/51200 s
rows: [5200, 105200]
test:
  - {rows: [105200, 184000]}
warmup: 50
