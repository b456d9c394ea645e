# LongAlign's packing with loss weighting, with its authors' settings (arXiv 2401.18058).
# The authors ran on 8 GPUs with ZeRO-3, offload and gradient checkpointing; `resources` only changes the speed.
name: longalign
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Leave this out for a model whose context is long enough already.
  context: {length: 65536}
data:
  train: demo/pirate.jsonl
  max_length: 65536
batching: pack
loss:
  weighting: sequence
training:
  epochs: 2
  batch_size: 96  # 8 packs of about 12 examples
  learning_rate: 2e-5
  schedule: cosine
  warmup_ratio: 0.03
  betas: [0.9, 0.95]
