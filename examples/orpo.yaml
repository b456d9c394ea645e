# ORPO (arXiv 2403.07691), which needs no supervised job before it.
name: orpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pairs.jsonl
  eval_fraction: 0.2
loss:
  type: orpo
  beta: 0.1
training:
  epochs: 3
  batch_size: 4
  learning_rate: 5e-6
evaluation:
  prompts: [My order is late.]
  sampling: {max_new_tokens: 32}
