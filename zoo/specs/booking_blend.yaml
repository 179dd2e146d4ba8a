description: "The Booking.com winner: a blend of mlp_smf, gru_ms_smf and xlnet_smf, one seed each"
kind: blend
members:
  mlp: {extends: mlp_smf}
  gru: {extends: gru_ms_smf}
  xlnet: {extends: xlnet_smf}
run: {split: folds, metric: hr@4}
search:
  evenness: {low: 0.0, high: 1.0}
  members.mlp.dropout: {choices: [0.1, 0.2, 0.3, 0.5]}
  members.gru.dropout: {choices: [0.1, 0.2, 0.3, 0.5]}
  members.xlnet.dropout: {choices: [0.1, 0.2, 0.3, 0.5]}
