description: Item vectors from biased walks on the directed graph of consecutive events, weighted by time and popularity.
kind: graph_embedding
search:
  p: {low: 0.25, high: 4.0, log: true}
  q: {low: 0.25, high: 4.0, log: true}
  window: {low: 2, high: 10}
  learning_rate: {low: 0.01, high: 0.06, log: true}
  decay: {low: 0.3, high: 1.0}
