# The shipped step-free-v2 model. An auxiliary loss teaches it the intermediates.
seed: 42
model:
  name: step-free-v2
  d_model: 128
  num_layers: 8
  num_heads: 4
  d_ff: 512
  max_seq_len: 32
data:
  preset: step-free
  # Short expressions come first. Later, `*` is drawn twice as often as `+` or `-`.
  mix:
    - task: {operators: "*", n_operands: 2, depth: 0}
      share: {0: 0.25, 0.2: 0.08, 0.5: 0.02}
    - task: {n_operands: [2, 3], depth: 0}
      share: {0: 0.45, 0.2: 0.12, 0.5: 0}
    - task: {operators: "+-**", n_operands: 3, depth: [0, 1], redundant: 0.2}
      share: {0: 0.2, 0.2: 0.45, 0.7: 0.2, 1: 0.1}
    - task: {operators: "+-**", n_operands: [3, 4]}
      share: {0: 0, 0.2: 0.05, 0.7: 0.3}
training:
  steps: 14000
  batch_size: 256
  precision: auto
  eval_interval: 500
  save_interval: 250
  auxiliary:
    column_layers: [2, 5]
    digit_layers: [3, 6]
  optimizer:
    name: muon
    lr: 2.5e-3
    weight_decay: 0.1
    betas: [0.9, 0.99]
    warmup_steps: 100
    decay_share: 0.9
