# A plain fine-tune on blocks of text: evaluated, sampled and plotted each epoch, keeping the best.
name: text
model: openai-community/gpt2
data:
  train: lighthouse.txt
  text_mode: blocks
  max_length: 32  # Short, as the example text is. With your own, use the model's context.
  eval_fraction: 0.1
training:
  epochs: 6
  batch_size: 8
  learning_rate: 1.372e-4
  schedule: constant
  warmup_ratio: 0
  weight_decay: 0.01
checkpoint:
  export: best
evaluation:
  prompts: ["Monday. Wind"]
  sampling: {temperature: 0.8, max_new_tokens: 40}
resources:
  gradient_checkpointing: true
