# ORPO: supervised tuning and learning from pairs, in one job.
name: orpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or job:<id>. A base model will do.
data:
  # Rows of prompt, chosen and rejected, as text or as messages: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show whether preference accuracy rises.
loss:
  type: orpo
  beta: 0.1  # The weight of the penalty on rejected answers.
training:
  epochs: 1
  batch_size: 16  # Pairs per step, however many GPUs there are.
  # learning_rate: 5e-6  # The default. With an adapter it is ten times as high.
evaluation:
  prompts: ["Introduce yourself."]  # Answered before training and after each epoch.
