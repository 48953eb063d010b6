# @package _global_
defaults:
  - override /task: forgetting
