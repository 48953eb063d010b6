# @package _global_
defaults:
  - override /task: real_text
