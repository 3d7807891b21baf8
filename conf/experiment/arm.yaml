# @package _global_
# A two-link arm with unknown friction and Coriolis forces tracks sines.
defaults:
  - override /plant: arm
  - override /network: universal
  - override /controller: feedforward
  - override /law: least_squares

duration: 60.0
change:
  plant: {friction: [8.0, 2.0]}
