# Basis Sharing with its authors' settings (arXiv 2410.03765), and their recovery by LoRA.
name: basis-sharing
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
  layers_per_basis: 2
  calibration: {examples: 256}
adapter:
  type: lora
  rank: 8
  alpha: 32
  targets: [c_attn]  # In the other families: [q_proj, v_proj].
training:
  epochs: 2
  batch_size: 1
  learning_rate: 1e-4
  schedule: constant
  warmup_ratio: 0
  seed: 2023
checkpoint:
  export: best
