# SimPO: learn from pairs with no reference model, by their log-probability per token.
name: simpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or a supervised job as job:<id>.
data:
  # Rows of prompt, chosen and rejected, as text or as messages: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show whether preference accuracy rises.
loss:
  type: simpo
  beta: 2
  gamma: 1  # The margin by which the chosen answer should lead.
training:
  epochs: 1
  batch_size: 16  # Pairs per step, however many GPUs there are.
  # learning_rate: 6e-7  # The default. With an adapter it is ten times as high.
evaluation:
  prompts: ["Introduce yourself."]  # Answered before training and after each epoch.
