description: Item vectors from uniform walks on the undirected graph of consecutive events
extends: node2vec
weighted: false
p: 1.0
q: 1.0
search:
  p: null
  q: null
