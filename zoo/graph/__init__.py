"""Item embeddings from random walks: node2vec and DeepWalk."""
