"""node2vec and DeepWalk as models. torch is loaded to train them, not to use them."""

import numpy as np

from datamodules.events import Events
from datamodules.items.vectors import unit_rows
from zoo.contract import Context, State
from zoo.vectors.config import GraphEmbeddingConfig
from zoo.vectors.model import VectorModel

MEDIAN_GAPS = 100
"""The default time scale, in median gaps between a sequence's events."""


def directions(vectors: np.ndarray) -> np.ndarray:
    """The vectors, centred and scaled to unit length.

    Negative sampling gives all of them a common component, which would blur their cosines.
    """
    return unit_rows(vectors - vectors.mean(axis=0))


class GraphState(State):
    """The size of the graph."""

    edges: int = 0


class GraphEmbedding(VectorModel[GraphEmbeddingConfig]):
    """Item vectors from skip-gram over random walks."""

    state_type = GraphState
    state: GraphState

    def _fit(self, events: Events, context: Context) -> None:
        from datamodules.graph.datamodule import WalkData, item_graph
        from zoo.vectors.skip_gram import SkipGram

        config = self.config
        time_scale = events.time_scale(config.time_scale, MEDIAN_GAPS)
        graph = item_graph(events, config.weighted, time_scale)
        self.state.edges = graph.num_edges
        self.item_vectors = np.zeros((events.n_items, config.width), np.float32)
        if not graph.num_edges:
            return
        walks = WalkData(graph, config.walk_length, config.p, config.q, config.batch_size, context.seed)
        module = SkipGram(config, walks.visits(), context.seed)
        self.state.completed = context.train(module, walks, max_epochs=config.epochs, precision="32-true")
        self.item_vectors[walks.nodes] = directions(module.vectors()[walks.nodes])
