# @package _global_
amplitude: 1.0 # of the sine reference and disturbance
lag: 1.0 # the typical delay of the options of `delay`
start: 0.0 # control and adaptation start at this time
surface: 5.0 # Λ: a second-order plant is tracked through s = ė + Λe
survey: 100.0 # seconds of a reference system from which network.scale=auto and noise.percent are calibrated
diagnose: true # record V and the weight error, where they exist

input:
  gain: 1.0 # the plant receives gain · u; the gain is unknown to the controller
  limit: null # actuator saturation: the maximum |u|; null is the plant's input_limit
  lag: 0.0 # time constant of the actuator's first-order lag, in seconds. See docs/hardware.md
  delay: 0.0 # seconds until u reaches the actuator; it adds to sampling.latency
sensor:
  delay: 0.0 # seconds until a measurement reaches the controller
  filter: 0.0 # time constant of a first-order filter on the noisy measurement, in seconds
noise:
  percent: 0.0 # standard deviation of the measurement noise, in % of the reference's RMS
  std: null # or in the units of the state
  interval: 0.01 # seconds between independent noise samples
pinning: # control only some nodes of a graph
  nodes: null # zero-based indices of the pinned nodes
  fraction: null # or this fraction of all nodes
  by: degree # degree | random
change:
  at: null # from this time the plant has the settings of change.plant
  plant: {}
failure:
  at: null # from this time a random fraction of the features is 0
  fraction: 0.3
trigger: # hold u between event-triggered updates. See docs/event-triggered.md
  threshold: null # update when the measured error has changed by this much; null is continuous control
  relative_threshold: 0.0 # this fraction of |e| is added to the threshold
  min_interval: 0.001 # the shortest time between updates, in seconds
  max_interval: 1.0 # the longest; equal to min_interval, it gives periodic updates
  baseline: true # report the updates saved, which takes about eight more runs
