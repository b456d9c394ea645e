# KTO: learn from thumbs up and down on single answers.
name: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or a supervised job as job:<id>.
data:
  # Chats, or prompts with responses, each with a label of true or false: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show whether preference accuracy rises.
loss:
  type: kto
  beta: 0.1  # Higher values keep the model closer to the one that it starts as.
  desirable_weight: 1  # Raise the weight of whichever label is rarer. The job says by how much.
  undesirable_weight: 1
training:
  epochs: 1
  batch_size: 16  # Rows per step, however many GPUs there are.
  # learning_rate: 1e-6  # The default. With an adapter it is ten times as high.
evaluation:
  prompts: ["Introduce yourself."]  # Answered before training and after each epoch.
