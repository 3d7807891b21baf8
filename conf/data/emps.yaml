# The electro-mechanical positioning system (Janot, Gautier, Brunot), as split by nonlinearbenchmark.org.
defaults:
  - log
  - _self_

root: ???
path: DATA_EMPS.mat
input: vir
output: qm
dt: 0.001
test_path: DATA_EMPS_PULSES.mat
warmup: 20
