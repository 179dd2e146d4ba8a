description: xlnet_smf at a size for the contest (the winners never published theirs)
extends: xlnet_smf
repeat_lags: 0
width: 256
layers: 2
heads: 8
dropout: 0.1
block_dropout: 0.1
rare: 9
loss: exact
batch_size: 2048
train: {epochs: 15, learning_rate: 0.001, weight_decay: 0.01, schedule: linear, averaging: 0.0}
