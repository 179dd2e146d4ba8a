"""Weighted Item CF, alone or multiplied by the similarities of item vectors."""

from functools import cached_property

import numpy as np
from pydantic import Field

from datamodules.errors import OutOfTime, UsageError
from datamodules.events import Events
from datamodules.options import TIME
from datamodules.steps import newest_steps, step_ages
from ranking.retrievers.config import ItemCFConfig
from ranking.retrievers.item_cf_kernels import similar_items
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.second_order import Links
from zoo.budget import Shares
from zoo.contract import Context, State

MEDIAN_GAPS = 10
"""The default time scale, in median gaps between a sequence's events."""


class ItemCFState(State):
    """What was left out because of the time limit."""

    skipped: list[str] = Field(default_factory=list)
    """The embeddings that had no time to train."""


class ItemCF(NeighbourModel[ItemCFConfig]):
    """Sums each history item's most similar items. `item_cf_kernels.similar_items` has the formula."""

    state_type = ItemCFState
    state: ItemCFState
    learned = (*NeighbourModel.learned, "first_times", "time_scale")
    first_times: np.ndarray
    time_scale: np.ndarray

    def _fit(self, events: Events, context: Context) -> None:
        config = self.config
        spaces = [(events.content[name], power) for name, power in config.content.items() if name in events.content]
        spaces += self._embedding_spaces(events, context)
        scale = events.time_scale(config.time_scale, MEDIAN_GAPS)
        self._set_table(similar_items(events, config, scale, spaces))
        self.time_scale = np.array([scale])
        self.first_times = np.full(events.n_items, events.times.max(initial=0))
        for piece in events.pieces():
            np.minimum.at(self.first_times, piece.items, piece.times)

    def _embedding_spaces(self, events: Events, context: Context) -> list[tuple[np.ndarray, int]]:
        """The item vectors of each embedding that there is time for, with its power."""
        factors = {name: factor for name, factor in self.config.embeddings.items() if factor and factor.power}
        configs = {name: factor.model for name, factor in factors.items()}
        spaces = []
        for name, budget in context.budget.part(Shares.EMBEDDINGS).for_models(configs):
            try:
                vectors = context.fit(name, configs[name], events, budget=budget).item_vectors
            except OutOfTime:
                self.state.skipped.append(name)
                continue
            if vectors is None:
                raise UsageError(f"embeddings.{name} has no item vectors. Use node2vec, deepwalk or a network.")
            spaces.append((vectors, factors[name].power))
        return spaces

    @cached_property
    def links(self) -> Links:
        """The graph of the second-order measures."""
        return Links.of(self.neighbours)

    def refit_config(self) -> ItemCFConfig:
        skipped = dict.fromkeys(self.state.skipped)
        return self.config.model_copy(update={"embeddings": self.config.embeddings | skipped})

    def prefers(self) -> set[str]:
        weighs_time = min(self.config.recency.time_floor, self.config.novelty_floor) < 1
        return {TIME} if weighs_time and np.isfinite(self.time_scale[0]) else set()

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        history = newest_steps(history, self.config.history)
        fading = self.config.recency
        gaps = np.repeat(history.times[history.last_rows], history.lengths) - history.times
        by_step = np.maximum(fading.step_floor, fading.decay ** step_ages(history))
        by_time = self._closeness(history, gaps, fading.time_floor)
        return history, by_step * by_time**2 * history.weights

    def _adjust_scores(self, history: Events, items: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Lifts the items that are rare, or that first appeared about the time of the history's last event."""
        if self.config.rarity_floor < 1:
            sums *= self._rarity[items]
        if self.config.novelty_floor < 1:
            gaps = history.times[history.last_rows, None] - self.first_times[items]
            sums *= self._closeness(history, gaps, self.config.novelty_floor)
        return sums

    @cached_property
    def _rarity(self) -> np.ndarray:
        """Each item's factor for being rare, which is 1 for a common item."""
        relative_to_floor = 1 / (1 + self.catalogue.counts) / self.config.rarity_floor
        return (np.maximum(1, relative_to_floor) ** 2).astype(np.float32)

    def _closeness(self, history: Events, gaps: np.ndarray, floor: float) -> np.ndarray:
        """1 / (1 + gap / time_scale), but at least `floor`. It is 1 for a history without times."""
        rate = np.float32(1 / self.time_scale[0] if history.timed else 0)
        return np.maximum(floor, 1 / (1 + np.abs(gaps, dtype=np.float32) * rate))
