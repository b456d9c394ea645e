# GRPO (arXiv 2402.03300), with two rewards: the right team, and an answer of one word.
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct  # To go on from a supervised job, write job:<id>.
data:
  train: tickets.csv
  columns: {prompt: "Which team gets this ticket: billing, shipping or accounts?\n{message}", response: team}
  eval_fraction: 0.2
loss:
  type: grpo
  rewards:
    - {type: exact_match, name: team, operation: contains, ignore_case: true}
    - {type: regex, name: brief, pattern: '^\w+\.?$', weight: 0.5}
  max_new_tokens: 16
training:
  epochs: 3
  batch_size: 4
  learning_rate: 1e-5
