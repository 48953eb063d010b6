# @package _global_
# A first look at one layer among all the others, on the three main tasks: add layer=NAME.
atlas: true

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      layer: ???
      seed: 0,1,2
      +panel: forgetting,recall,real_text
