"""Options of the models that recommend by item vectors."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from zoo.config import ModelConfig


class VectorConfig(ModelConfig):
    """Base of the models that recommend the items whose vectors are nearest to a history's."""

    history: PositiveInt = 20
    """The newest events of a query that count."""
    decay: float = Field(0.7, gt=0, le=1)
    """Weight of a history's event, relative to the one after it."""


class GraphEmbeddingConfig(VectorConfig):
    """Skip-gram over random walks on the graph of consecutive events."""

    model: ClassVar[str] = "zoo.vectors.graph_embedding:GraphEmbedding"
    distributed: ClassVar[bool] = True

    kind: Literal["graph_embedding"] = "graph_embedding"
    weighted: bool = True
    """Directed edges, weighted by time gap and popularity (node2vec), or plain undirected ones (DeepWalk)."""
    p: PositiveFloat = 2.0
    """A walk goes back to where it came from with the bias 1 / p."""
    q: PositiveFloat = 0.5
    """A walk moves away from where it came from with the bias 1 / q."""
    time_scale: PositiveFloat | None = None
    """The gap that halves an edge's weight, in seconds or the counter's unit. Null takes it from the log."""
    width: PositiveInt = 128
    epochs: PositiveInt = 10
    """Each epoch draws one new walk from every item."""
    walk_length: int = Field(20, ge=2)
    window: PositiveInt = 10
    """The farthest context of a walk's item. Nearer ones weigh more."""
    negatives: PositiveInt = 5
    learning_rate: PositiveFloat = 0.04
    """Of plain gradient descent. It falls linearly to zero."""
    batch_size: PositiveInt = 256
    """Walks a step, over all devices. A small graph takes fewer."""

    def with_epochs(self, epochs: int) -> Self:
        return self.model_copy(update={"epochs": epochs})
