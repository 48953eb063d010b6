# @package _global_
# The preview, with a search for the layer's rate and shape: add layer=NAME.
defaults:
  - preview
  - override /search: pilot
