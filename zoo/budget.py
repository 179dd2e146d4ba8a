"""The time of a fit, and every rule by which `--time-limit` is shared out."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from zoo.config import ModelConfig


class Shares:
    """Each is a share of the time that its owner has left, so what one step saves goes to those after it."""

    # A command
    BEFORE_SAVING = 0.92
    VALIDATION = 0.55
    """With several folds there is no refit, and each gets an equal part of all."""
    FOLD_FIT = 0.9
    FOLD_SCORING = 0.3
    """Of the fold's share, taken of what is left once its model is fitted."""
    REFIT = 0.35
    """Of the whole, and kept even if validation ran late: a shorter refit would be worse than what was scored."""
    TRIALS = 0.75
    WINNER = 0.5

    # A model that chooses its epochs
    SEARCH = 0.5
    """The rest is kept for its refit."""
    FIRST_EPOCH_TRIAL = 0.25
    """After this much, a network whose first epoch (or shard, on a large log) would end too late gives up."""

    # Item CF
    EMBEDDINGS = 0.9

    # A ranker
    SOURCES = 0.7
    LATE_SOURCES = 0.1
    """The least that sources get when their share is used up."""
    TRAINING_ROWS = 0.2
    BOOSTERS = 0.8


NETWORK_COST = 10
"""A network's claim on time, against a counting model's."""


@dataclass(frozen=True)
class Budget:
    """The time until a deadline. Without a time limit it is infinite, and so is every part of it."""

    deadline: float = math.inf
    """As `time.time()` counts."""

    @classmethod
    def of_command(cls, minutes: float | None, started: float) -> "Budget":
        return cls(started + 60 * (minutes or math.inf) * Shares.BEFORE_SAVING)

    @property
    def is_limited(self) -> bool:
        return math.isfinite(self.deadline)

    @property
    def is_spent(self) -> bool:
        return self.seconds <= 0

    @property
    def seconds(self) -> float:
        """What is left. It is negative once the deadline has passed."""
        return self.deadline - time.time()

    def part(self, share: float) -> "Budget":
        """A share of what is left, beginning now."""
        return Budget(time.time() + share * self.seconds)

    def at_least(self, seconds: float) -> "Budget":
        """This budget, made longer if fewer seconds are left."""
        return Budget(max(self.deadline, time.time() + seconds))

    def in_turn[Key](self, costs: Mapping[Key, float]) -> Iterator[tuple[Key, "Budget"]]:
        """A part for each step as its turn comes, by its cost among the steps that are still waiting."""
        waiting = sum(costs.values())
        for key, cost in costs.items():
            yield key, self.part(cost / waiting)
            waiting -= cost

    def for_models[Key](self, configs: Mapping[Key, ModelConfig]) -> Iterator[tuple[Key, "Budget"]]:
        """`in_turn` for fits, of which networks get the most."""
        return self.in_turn({key: _cost_of(config) for key, config in configs.items()})


def _cost_of(config: ModelConfig) -> int:
    if config.distributed:
        return NETWORK_COST
    return 1 + sum(map(_cost_of, config.parts().values()))
