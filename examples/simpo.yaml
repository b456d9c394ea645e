# SimPO (arXiv 2405.14734), with settings from its authors' range.
name: simpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # To go on from a supervised job, write job:<id>.
data:
  train: pairs.jsonl
  eval_fraction: 0.2
loss:
  type: simpo
  beta: 2
  gamma: 1
training:
  epochs: 3
  batch_size: 4
  learning_rate: 6e-7
evaluation:
  prompts: [My order is late.]
  sampling: {max_new_tokens: 32}
