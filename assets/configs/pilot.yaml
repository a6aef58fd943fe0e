# The shipped pilot: 0.66M parameters. `lens-arith train --config pilot --out runs/pilot`
seed: 42
model:
  name: pilot
  d_model: 128
  num_layers: 4
  num_heads: 4
  d_ff: 384
  max_seq_len: 32
data:
  preset: pilot
training:
  steps: 23000
  batch_size: 128
  eval_interval: 500
  save_interval: 250
  optimizer:
    name: muon
    lr: 1.5e-3
    weight_decay: 0.1
    betas: [0.9, 0.99]
    warmup_steps: 100
    decay_through: {4500: 1.0, 11500: 0.3333333333333333}
