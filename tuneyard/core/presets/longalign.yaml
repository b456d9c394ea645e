# LongAlign: train on long examples mixed with short ones, and lengthen the model's context.
name: longalign
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or job:<id>.
  context: {length: 32768}  # Remove this if the model's context is long enough already.
data:
  # Chats, or prompts with responses: JSON, JSON Lines, CSV or Parquet.
  train: data.jsonl
  eval_fraction: 0.1  # Held out, to show when more training stops helping.
loss:
  weighting: sequence  # Each example counts the same, however long its answer is.
batching: pack  # Or `sort`, for steps of examples of similar length.
training:
  epochs: 2
  batch_size: 16  # Its authors use about 96, on far more data.
  learning_rate: 2e-5
  betas: [0.9, 0.95]
resources:
  gpus_per_node: 1  # Changes the speed, not the result.
