# @package _global_
# Your own plant tracks sines: add plant._target_=my_plant.py:Tank.
defaults:
  - override /plant: custom
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 100.0
