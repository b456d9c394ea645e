# DPO (arXiv 2305.18290), with its authors' beta and learning rate.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # To go on from a supervised job, write job:<id>.
data:
  train: pairs.jsonl
  eval_fraction: 0.2
loss:
  type: dpo
  beta: 0.1
training:
  epochs: 3
  batch_size: 4
  learning_rate: 1e-6
evaluation:
  prompts: [My order is late.]
  sampling: {max_new_tokens: 32}
