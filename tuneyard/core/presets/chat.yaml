# Teach a chat model from example conversations, training every weight.
name: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or job:<id>.
data:
  # Chats, or prompts with responses: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show when more training stops helping.
  # system: You answer briefly.  # For chats that have no system message.
  # columns: {prompt: question, response: answer}  # Only if they are not detected.
training:
  epochs: 3
  batch_size: 16  # Examples per step, however many GPUs there are.
  learning_rate: 2e-5  # A run of a few dozen steps needs more, such as 2e-4.
checkpoint:
  export: best  # The step with the lowest held-out loss, rather than the last.
evaluation:
  prompts: ["Introduce yourself."]  # Answered before training and after each epoch.
resources:
  gpus_per_node: 1  # Changes the speed, not the result.
