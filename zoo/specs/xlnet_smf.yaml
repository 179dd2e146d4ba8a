description: XLNet trained by masking, with a session-based matrix factorisation head
kind: xlnet_smf
objective: masked
embed_counts: null
dropout: 0.25
trip_features: true
rare: null
reverse: null
train: {learning_rate: 0.002}
search:
  width: {choices: [32, 64, 128]}
  layers: {low: 1, high: 3}
  dropout: {low: 0.0, high: 0.6}
  mask_rate: {low: 0.15, high: 0.6}
  train.learning_rate: {low: 0.0005, high: 0.01, log: true}
  train.weight_decay: {low: 0.01, high: 1.0, log: true}
