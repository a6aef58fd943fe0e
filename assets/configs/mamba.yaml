# The shipped pilot-mamba: a small transformers Mamba on the pilot's task.
seed: 42
model:
  name: pilot-mamba
  kind: mamba
  d_model: 96
  num_layers: 4
  d_state: 8
  max_seq_len: 32
data:
  preset: pilot
training:
  steps: 3000
  batch_size: 128
  optimizer:
    name: muon
    lr: 3e-3
    weight_decay: 0.1
    betas: [0.9, 0.99]
    decay_share: 0.7
