# Teaches a small chat model to answer like a pirate. The 40 chats in pirate.jsonl are model-written.
name: pirate
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: pirate.jsonl
training:
  epochs: 3
  batch_size: 8
  learning_rate: 3e-4
checkpoint:
  every_steps: 100
