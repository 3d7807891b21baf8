# Every setting of `train` applies. See docs/tuning.md.
defaults:
  - train
  - _self_

# [low, high] of each setting to tune. null keeps its value. auto is the default range, if the
# controller has one for that setting.
gains:
  controller:
    kp: auto
    ki: auto
    kd: auto
    filter_time: auto
    bandwidth: auto
    input_gain: auto
    predictor_gain: auto
  law: {gain: auto}
  surface: auto
  trial: # of a dead-time experiment
    gains: {kp: auto, ki: auto, kd: auto, filter_time: auto}
    predictive: {learning: auto, smoothing: auto}
pi_gains: # the same for the PI baseline; null skips it
  controller: {kp: [0.1, 1000.0], ki: [0.1, 1.0e+5]}
  surface: auto
  trial:
    gains: {kp: auto, ki: auto}
conditions: null # hardware, or a list or mapping of overrides; the loop must be stable under all
search_orders: false # under conditions, also search the observer or filter order of adrc and l1
effort: peak_control # peak_control | control_effort | control_energy
effort_limit: null # null is the effort at the experiment's own gains; under conditions, no limit
rounds: null # null is 10; under conditions, 30
population: 12 # trials in each round

ensemble:
  size: 2

hydra:
  job:
    name: tune_${hydra.runtime.choices.experiment}
