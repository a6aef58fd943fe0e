# The 10M model on the same task as the pilot. `make sizes-10m` adds it to the size table.
seed: 42
model:
  name: 10m
  d_model: 384
  num_layers: 6
  num_heads: 6
  d_ff: 1536
  max_seq_len: 32
data:
  preset: pilot
training:
  steps: 1500
  batch_size: 128
  precision: auto
  eval_interval: 100
  save_interval: 100
  optimizer:
    name: muon
    lr: 1.5e-3
    weight_decay: 0.1
    betas: [0.9, 0.99]
    warmup_steps: 100
    decay_share: 0.7
