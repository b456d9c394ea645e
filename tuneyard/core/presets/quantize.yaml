# BitDistiller: round the weights to 2, 3 or 4 bits, and train the result towards the original.
name: quantize
model: HuggingFaceTB/SmolLM2-135M-Instruct  # A hub id, a folder, or job:<id>.
data:
  # Examples like those that the model will meet: JSON, JSON Lines, CSV, Parquet or a text file.
  train: data.jsonl
  eval_fraction: 0.1  # The report compares the original and the result on this share.
  # from_teacher: {max_new_tokens: 256}  # Use the rows as prompts only, and train on the original's answers.
compression:
  type: quantize
  format: int4  # int3 and int2 are smaller, and need much more training.
loss:
  type: distill  # The teacher is the model before compression.
training:
  # max_steps: 0  # Only round and report. At 4 bits that may be enough.
  epochs: 2
  batch_size: 16  # Its authors use 128, on far more data.
  learning_rate: 8e-6  # A run of a few dozen steps needs more.
  schedule: constant
checkpoint:
  export: best  # The step nearest to the original on the held-out data, rather than the last.
