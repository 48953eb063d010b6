# @package _global_
# How fast does each family forget? Small budgets need only short streams and a narrow backbone.
defaults:
  - override /task: forgetting

task:
  train_delay: 64
model:
  d_model: 32
train:
  steps: 300
  lr: 0.04
delay: [1, 2, 4, 8, 16, 32, 64, 128]
score:
  episodes: 64

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
    grids:
      - budget: 1KiB,512B,256B
        layer: ttt_linear,knn,gated_deltanet,mamba2,sliding_window
      - layer: attention
        budget: none
