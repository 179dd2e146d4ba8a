"""A sequence's own items, by how often and how lately it chose them, and how readily each is chosen again."""

from functools import partial

import numpy as np
from pydantic import Field

from datamodules.events import Events
from datamodules.kinds import count_kinds, kinds_of, marks_of
from datamodules.options import WEIGHT
from datamodules.steps import previous_rows, step_ages
from datamodules.utils.arrays import padded
from datamodules.validation.metrics import Metric
from datamodules.validation.openings import hold_out
from datamodules.validation.splits import last_targets
from ranking.retrievers.config import BuyAgainConfig
from ranking.retrievers.neighbour_model import NeighbourModel
from ranking.retrievers.neighbour_table import Neighbours
from zoo.contract import Context, State

DECAYS = (0.9, 1.0, 0.97, 0.75, 0.5, 0.1)
WEIGHT_POWERS = (1.0, 0.5, 0.0)
"""What a fit chooses from. The first wins a tie."""
EVENTS_TO_CHOOSE_BY = 300_000
SEQUENCES_TO_CHOOSE_BY = 4000
PRIOR_REPEATS = 3
"""A rate is drawn towards the log's mean, as if that had been seen in so many repeats."""
LEAST_WEIGHT = 1e-9


class BuyAgainState(State):
    """What the history is weighed by."""

    decay: float = 1.0
    weight_power: float = 1.0
    types: list[str] = Field(default_factory=list)
    marks: list[str] = Field(default_factory=list)


class BuyAgain(NeighbourModel[BuyAgainConfig]):
    """Each item is its own only neighbour, with its rate of being rebought for a weight."""

    reads_live = True
    state_type = BuyAgainState
    state: BuyAgainState
    learned = (*NeighbourModel.learned, "kind_rates")
    kind_rates: np.ndarray
    """By kind of event: how often it is the last of its item before a target, relative to the mean."""

    def _fit(self, events: Events, context: Context) -> None:
        if not context.repeats:
            context.say("Repeats are excluded, so buy_again can only offer popular items. See --repeats.")
        self.state.types = list(events.schema.types)
        self.state.marks = sorted(marks_of(events))
        item_rates, self.kind_rates = _rates(events)
        # The rates have seen the targets by which the weighting is chosen, so they join only afterwards.
        self._set_table(_own_neighbours(np.ones(events.n_items)))
        self._choose_weighting(events, context.metric)
        self._set_table(_own_neighbours(item_rates**self.config.rate_power))

    def _choose_weighting(self, events: Events, metric: Metric) -> None:
        """Settles what the spec leaves open, by the last targets of some sequences. Their order is that of a hash."""
        config = self.config
        choices = {
            "decay": DECAYS if config.decay is None else [config.decay],
            "weight_power": WEIGHT_POWERS if config.weight_power is None else [config.weight_power],
        }
        n_sequences = min(int(events.offsets.searchsorted(EVENTS_TO_CHOOSE_BY)), SEQUENCES_TO_CHOOSE_BY)
        some = events.view(slice(n_sequences))
        held_out = hold_out(some, *last_targets(some))

        def score(name: str, value: float) -> float:
            setattr(self.state, name, value)
            return metric.of(self.top_k(held_out.queries, metric.k).items, held_out.targets)

        for name, values in choices.items():
            is_open = len(values) > 1 and len(held_out) and (name == "decay" or WEIGHT in events.columns)
            setattr(self.state, name, max(values, key=partial(score, name)) if is_open else values[0])

    def prefers(self) -> set[str]:
        return set(self.state.marks)

    def _table_for(self, history: Events) -> Neighbours:
        """An item that came after the fit has the mean rate."""
        rates = self.neighbours.weights
        return self.neighbours if history.n_items <= len(rates) else _own_neighbours(padded(rates, history.n_items, 1))

    def _weighted_history(self, history: Events) -> tuple[Events, np.ndarray]:
        by_age = np.maximum(self.state.decay ** step_ages(history), LEAST_WEIGHT)
        by_kind = self.kind_rates[kinds_of(history, self.state.types)] ** self.config.rate_power
        by_role = np.where(history.is_target, 1, max(self.config.evidence, LEAST_WEIGHT))
        return history, by_age * by_kind * by_role * history.weights**self.state.weight_power


def _own_neighbours(weights: np.ndarray) -> Neighbours:
    n_items = len(weights)
    items = np.arange(n_items, dtype=np.int32)
    return Neighbours(np.arange(n_items + 1), np.ones(n_items, np.int32), items, weights.astype(np.float32))


def _rates(events: Events) -> tuple[np.ndarray, np.ndarray]:
    """Relative rates of coming again as a target: of each item, for every step after its first; and of each kind."""
    types = events.schema.types
    by_item = np.zeros((2, events.n_items))
    by_kind = np.zeros((2, count_kinds(types)))
    for piece in events.pieces():
        previous = previous_rows(piece)
        is_repeat = (previous >= 0) & piece.is_target
        kinds = kinds_of(piece, types)
        by_item[0] += np.bincount(piece.items[is_repeat], minlength=events.n_items)
        by_item[1] += np.bincount(piece.items, step_ages(piece) * (previous < 0), events.n_items)
        by_kind[0] += np.bincount(kinds[previous[is_repeat]], minlength=by_kind.shape[1])
        by_kind[1] += np.bincount(kinds, minlength=by_kind.shape[1])
    return _relative_rates(*by_item), _relative_rates(*by_kind)


def _relative_rates(repeats: np.ndarray, chances: np.ndarray) -> np.ndarray:
    expected = chances * repeats.sum() / max(chances.sum(), 1)
    return (repeats + PRIOR_REPEATS) / (expected + PRIOR_REPEATS)
