# The shipped pilot-v2: the pilot's shape, on a task that draws every tree of parentheses alike.
seed: 42
model:
  name: pilot-v2
  d_model: 128
  num_layers: 4
  num_heads: 4
  d_ff: 384
  max_seq_len: 32
data:
  preset: pilot-v2
  mix:  # Five operands have most of the trees, and are the hardest.
    - task: {n_operands: 5, depth: [1, 2], redundant: 0.6, deeper: 2}
      share: {0.1: 0, 0.4: 0.6}
training:
  steps: 20000
  batch_size: 128
  precision: auto
  eval_interval: 500
  save_interval: 250
  optimizer:
    name: muon
    lr: 2e-3
    weight_decay: 0.1
    betas: [0.9, 0.99]
    warmup_steps: 100
    decay_share: 0.85
