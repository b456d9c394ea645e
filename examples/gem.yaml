# GEM with its authors' settings (arXiv 2408.16673).
name: gem
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/pirate.jsonl
  eval_fraction: 0.1
  max_length: 2048
loss:
  type: gem
  beta: 0.7
  h: logsigmoid
training:
  epochs: 3
  batch_size: 128
  learning_rate: 2e-5
  schedule: cosine
  warmup_ratio: 0.03
evaluation:
  prompts: [Tell me about the sea.]
  sampling: {temperature: 1, max_new_tokens: 48}
