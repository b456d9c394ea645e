# BitDistiller with its authors' settings (arXiv 2402.10631): 2 bits, distilled on the model's own answers.
name: bitdistiller
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo/pirate.jsonl  # Only the prompts are used.
  from_teacher: {temperature: 0.7, top_p: 1, max_new_tokens: 1024}
  max_length: 1024
  train_on: all
  eval_fraction: 0.2
compression:
  type: quantize
  format: int2
  group_size: 64  # Published as 128, which does not divide this model's width of 576.
  recipe: published  # Their clipping. The default, gptq, loses far less.
  calibration: {examples: 128, max_length: 512}
loss:
  type: distill
  divergence: cakld
training:
  epochs: 4
  batch_size: 128
  learning_rate: 8e-6
  schedule: constant
  warmup_ratio: 0
checkpoint:
  export: best
