# GRPO: learn from rewards, on prompts whose answers a grader can check.
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or a supervised job as job:<id>.
data:
  # Prompts or chats, each with the answer that is expected: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show whether the reward rises.
loss:
  type: grpo
  # Any graders, each with a weight. The model must sometimes earn more than at other times, or it learns nothing.
  rewards: [{type: exact_match}]
  group_size: 8  # Answers to each prompt.
  max_new_tokens: 64
training:
  epochs: 1
  batch_size: 8  # Prompts per step, however many GPUs there are.
  # learning_rate: 1e-6  # The default. With an adapter it is ten times as high.
