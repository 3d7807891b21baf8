# @package _global_
defaults_version: 2 # an earlier one selects that version's defaults. See docs/stored-runs.md
