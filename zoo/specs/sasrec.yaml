description: Causal self-attention with a tied output
kind: sasrec
dropout: 0.45
train: {weight_decay: 0.2}
lookahead: 0.3
item_bias: false
search:
  width: {choices: [32, 64, 128]}
  layers: {low: 1, high: 3}
  dropout: {low: 0.1, high: 0.7}
  lookahead: {low: 0.0, high: 0.6}
  train.learning_rate: {low: 0.0005, high: 0.01, log: true}
  train.weight_decay: {low: 0.01, high: 1.0, log: true}
