"""A counting model of your own: python cli.py fit --plugin examples/same_start.py --model examples/same_start.yaml"""

import numpy as np

from datamodules.events import Events
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours
from zoo.config import ModelConfig
from zoo.contract import Context


class SameStart(NeighbourModel["SameStartConfig"]):
    """Recommends what is common in the sequences that began as this one did."""

    def _fit(self, events: Events, context: Context) -> None:
        beginnings = events.items[events.first_rows[events.owners]]
        table = Neighbours.from_pairs(beginnings, events.items, np.ones(len(events)), events.n_items)
        self._set_table(table.strongest(self.config.neighbours))

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        first_only = history.where(history.positions == 0)
        return first_only, np.ones(len(first_only))


class SameStartConfig(ModelConfig):
    """The options of `SameStart`."""

    model = SameStart
    kind: str = "same_start"
    neighbours: int = 500
    """How many items are kept for each beginning."""
