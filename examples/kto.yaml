# KTO (arXiv 2402.01306), on answers with a thumb up or down.
name: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct  # To go on from a supervised job, write job:<id>.
data:
  train: thumbs.csv
  eval_fraction: 0.2
loss:
  type: kto
  beta: 0.1
training:
  epochs: 3
  batch_size: 4
  learning_rate: 1e-6
evaluation:
  prompts: [My order is late.]
  sampling: {max_new_tokens: 32}
