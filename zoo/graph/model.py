"""node2vec and DeepWalk as models. torch is loaded to train them, not to use them."""

import numpy as np

from datamodules.content import unit_rows
from datamodules.events import Events
from datamodules.gaps import time_scale
from zoo.contract import Context
from zoo.graph.config import GraphEmbeddingConfig
from zoo.vectors import VectorModel

MEDIAN_GAPS = 100


def directions(vectors: np.ndarray) -> np.ndarray:
    """Unit vectors from their mean. Negative sampling gives all of them a common part, which blurs cosines."""
    return unit_rows(vectors - vectors.mean(axis=0))


class GraphEmbedding(VectorModel[GraphEmbeddingConfig]):
    def _fit(self, events: Events, context: Context) -> None:
        from datamodules.graph import WalkData, item_graph
        from zoo.graph.skip_gram import SkipGram

        config = self.config
        graph = item_graph(events, config.weighted, time_scale(events, config.time_scale, MEDIAN_GAPS))
        self.facts["edges"] = graph.num_edges
        self.item_vectors = np.zeros((events.n_items, config.width), np.float32)
        if not graph.num_edges:
            return
        walks = WalkData(graph, config.walk_length, config.p, config.q, config.batch_size, context.seed)
        module = SkipGram(config, walks.visits(), context.seed)
        trainer = context.trainer(max_epochs=config.epochs, precision="32-true")
        trainer.fit(module, walks, ckpt_path=context.checkpoint)
        self.item_vectors[walks.nodes] = directions(module.vectors()[walks.nodes])
