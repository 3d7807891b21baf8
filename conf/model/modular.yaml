# A block diagram of physical elements, found by genetic programming. See docs/modular.md.
_target_: rnn_track.sysid.fit_modular
blocks: null # the blocks allowed, such as [saturation, dead_zone, first_order]; null is all
exclude: [] # blocks to exclude; also offset, parallel and feedback
time_constants: [] # approximate values, in the log's unit of time
criterion: aic # or fpe or mse, on the held-out samples
max_parameters: null # for each output; null is 20, or fewer if the input is sinusoidal

generations: 300 # the maximum number; each fits up to 192 candidates
patience: 50 # stop after this many generations without progress
seconds: null # time limit of the search
samples: 3000 # the maximum that the search uses; the final fit uses up to 100,000
workers: null # threads; null is one for each core
checkpoint: ${hydra:runtime.output_dir}/search.json
resume: null # the directory of an earlier run, or its search.json
