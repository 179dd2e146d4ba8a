"""Neighbours by content, which reach items that nobody has chosen yet."""

import numpy as np

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.items.vectors import unit_rows
from ranking.retrievers.config import ContentConfig
from zoo.contract import Context
from zoo.vectors.model import VectorModel


class ContentNeighbours(VectorModel[ContentConfig]):
    """Recommends by the cosine of the items' content vectors. Every kind of content weighs the same."""

    def _fit(self, events: Events, context: Context) -> None:
        if not events.content:
            raise UsageError("A model of the kind `content` needs the items' content. Pass --items PATH.")
        kinds = [events.content[name] for name in sorted(events.content)]
        self.item_vectors = unit_rows(np.hstack(kinds))
