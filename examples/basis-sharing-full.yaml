# Basis Sharing with its authors' settings (arXiv 2410.03765), and their recovery by training every weight.
name: basis-sharing-full
model: openai-community/gpt2
data:
  train: lighthouse.txt  # Far too short to calibrate well: the authors use 256 blocks of the model's context.
  text_mode: blocks
  max_length: 128  # With your own text, use the model's context.
  eval_fraction: 0.2
compression:
  type: basis_sharing
  recipe: published  # The default, weighted, loses less.
  reduction: 0.2
training:
  epochs: 3
  batch_size: 8
  learning_rate: 2e-6
  schedule: constant
  warmup_ratio: 0
  weight_decay: 0.001
  max_grad_norm: 0.01
  seed: 2023
checkpoint:
  export: best
