# @package _global_
defaults:
  - override /task: state_tracking
