# @package _global_
# Release 0.1.0. A setting that belongs to no group option gets its old default here.
defaults_version: 1
