# python -m rnn_track.identify. See docs/identify.md.
defaults:
  - hydra: default
  - data: log
  - model: rnn
  - _self_

seed: 0
figures: true
