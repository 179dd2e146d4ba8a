"""Weighted Item CF, alone or multiplied by the similarities of item vectors."""

from functools import cached_property

import numpy as np

from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Events
from datamodules.gaps import time_scale
from datamodules.options import TIME
from ranking.neighbour_model import NeighbourModel
from ranking.second_order import Links
from ranking.similarity import similar_items
from ranking.similarity_config import ItemCFConfig
from zoo.contract import Context
from zoo.vectors import ages

MEDIAN_GAPS = 10


class ItemCF(NeighbourModel[ItemCFConfig]):
    learned = (*NeighbourModel.learned, "first_times", "time_scale")
    first_times: np.ndarray
    time_scale: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        config = self.config
        spaces = [(events.content[name], power) for name, power in config.content.items() if name in events.content]
        factors = {name: factor for name, factor in config.embeddings.items() if factor and factor.power}
        for done, (name, factor) in enumerate(factors.items()):
            try:
                embedding = context.fit(name, factor.model, events, share=0.9 / (len(factors) - done))
            except OutOfTime:
                self.facts.setdefault("skipped", []).append(name)
                continue
            if not hasattr(embedding, "item_vectors"):
                raise UsageError(f"embeddings.{name} has no item vectors. Use node2vec, deepwalk or a network.")
            spaces.append((embedding.item_vectors, factor.power))
        scale = time_scale(events, config.time_scale, MEDIAN_GAPS)
        self._adopt(similar_items(events, config, scale, spaces))
        self.time_scale = np.array([scale])
        self.first_times = np.full(events.n_items, events.times.max(initial=0))
        np.minimum.at(self.first_times, events.items, events.times)

    @cached_property
    def links(self) -> Links:
        """The graph of the second-order measures."""
        return Links.of(self.neighbours)

    def settled(self) -> ItemCFConfig:
        skipped = dict.fromkeys(self.facts.get("skipped", []))
        return self.config.model_copy(update={"embeddings": self.config.embeddings | skipped})

    def prefers(self) -> set[str]:
        weighs_time = min(self.config.recency.time_floor, self.config.novelty_floor) < 1
        return {TIME} if weighs_time and np.isfinite(self.time_scale[0]) else set()

    def _weighted(self, history: Events) -> tuple[Events, np.ndarray]:
        history, fading = history.newest(self.config.history), self.config.recency
        gaps = np.repeat(history.times[history.offsets[1:] - 1], history.lengths) - history.times
        by_step = np.maximum(fading.step_floor, fading.decay ** ages(history))
        return history, by_step * self._closeness(history, gaps, fading.time_floor) ** 2

    def _favour(self, history: Events, items: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Lifts the items that are rare, or that first appeared about the time of the history's last event."""
        if self.config.rarity_floor < 1:
            sums *= self._rarity[items]
        if self.config.novelty_floor < 1:
            gaps = history.times[history.offsets[1:] - 1, None] - self.first_times[items]
            sums *= self._closeness(history, gaps, self.config.novelty_floor)
        return sums

    @cached_property
    def _rarity(self) -> np.ndarray:
        return (np.maximum(1, 1 / (1 + self.catalogue.counts) / self.config.rarity_floor) ** 2).astype(np.float32)

    def _closeness(self, history: Events, gaps: np.ndarray, floor: float) -> np.ndarray:
        rate = np.float32(1 / self.time_scale[0] if history.timed else 0)
        return np.maximum(floor, 1 / (1 + np.abs(gaps, dtype=np.float32) * rate))
