# Distillation alone: a small model learns from a larger one with the same tokenizer.
name: distill
model: distilbert/distilgpt2
data:
  train: lighthouse.txt
  eval_fraction: 0.2
loss:
  type: distill
  teacher: openai-community/gpt2
  divergence: forward
training:
  epochs: 3
  batch_size: 4
