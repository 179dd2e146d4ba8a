description: A GRU over the last five stops, with a multi-stage head that re-ranks its top 50
kind: gru_ms_smf
trip_features: true
rare: null
reverse: null
search:
  width: {choices: [32, 64, 128]}
  hidden: {choices: [128, 256, 512, 1024]}
  dropout: {low: 0.0, high: 0.6}
  train.learning_rate: {low: 0.0005, high: 0.01, log: true}
  train.weight_decay: {low: 0.01, high: 1.0, log: true}
