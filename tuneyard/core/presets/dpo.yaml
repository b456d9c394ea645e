# DPO: learn from pairs of a better and a worse answer.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or a supervised job as job:<id>.
data:
  # Rows of prompt, chosen and rejected, as text or as messages: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show whether preference accuracy rises.
loss:
  type: dpo
  beta: 0.1  # Higher values keep the model closer to the one that it starts as.
  # sft_weight: 0.2  # Keeps the chosen answers likely.
  # label_smoothing: 0.1  # If about this share of the pairs is the wrong way round.
training:
  epochs: 1
  batch_size: 16  # Pairs per step, however many GPUs there are.
  # learning_rate: 1e-6  # The default. With an adapter it is ten times as high.
evaluation:
  prompts: ["Introduce yourself."]  # Answered before training and after each epoch.
