description: mlp_smf at the contest's size and schedule
extends: mlp_smf
repeat_lags: 0
width: 64
hidden: 1024
dropout: 0.2
rare: 9
loss: exact
batch_size: 1024
train: {epochs: 12, learning_rate: 0.003, weight_decay: 0.0, schedule: one_cycle, averaging: 0.0}
