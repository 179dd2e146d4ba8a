description: Item vectors from biased walks on the weighted graph of consecutive events
kind: graph_embedding
search:
  p: {low: 0.25, high: 4.0, log: true}
  q: {low: 0.25, high: 4.0, log: true}
  window: {low: 2, high: 10}
  learning_rate: {low: 0.02, high: 0.05, log: true}
  decay: {low: 0.3, high: 1.0}
