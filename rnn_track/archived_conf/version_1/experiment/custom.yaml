# @package _global_
# Your own plant follows sines: add plant._target_=my_plant.py:Tank.
defaults:
  - override /plant: custom
  - override /network: universal
  - override /controller: direct
  - override /law: composite

duration: 100.0
