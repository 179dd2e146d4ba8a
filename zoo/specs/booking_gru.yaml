description: gru_ms_smf at the contest's size and schedule
extends: gru_ms_smf
tied: false
repeat_lags: 0
width: 400
hidden: 768
dropout: 0.0
embed_counts: true
rare: 9
loss: exact
batch_size: 512
train: {epochs: 5, learning_rate: 0.001, weight_decay: 0.0, schedule: steps, averaging: 0.0}
