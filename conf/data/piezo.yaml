# A piezo actuator (Aye, Ang): trained at one amplitude, and tested on others.
defaults:
  - log
  - _self_

root: ???
path: Model_Vi_Do.dat
input: 0
output: 4
dt: 0.005
test_path: Test_Vi_Do_Di.dat
