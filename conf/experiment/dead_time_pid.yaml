# @package _global_
# The baseline of dead_time: a PID, tuned for the minimum error on the run that scores it.
defaults:
  - dead_time

trial:
  control: pid
