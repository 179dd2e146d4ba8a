"""Models that recommend by item vectors, and node2vec and DeepWalk, which learn them from random walks."""
