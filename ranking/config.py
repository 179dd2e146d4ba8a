"""Options of the baselines, bags and blends."""

from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from zoo.config import ModelConfig, Part


class PopularityConfig(ModelConfig):
    model = "ranking.popularity:Popularity"
    kind: str = "popularity"
    half_life: float | None = Field(None, gt=0)
    """An event's weight halves over this share of a timed log, counted in events from its end. Null: plain counts."""


class TransitionsConfig(ModelConfig):
    model = "ranking.transitions:Transitions"
    kind: str = "transitions"
    window: int = Field(20, ge=1, le=1000)
    """A pair is an event and one of so many after it."""
    gap_power: NonNegativeFloat = 0.6
    """A pair counts 1 / gap ** gap_power."""
    backward: float = Field(0.15, ge=0, le=1)
    """What a pair counts in the opposite direction, relative to its own."""
    source_power: float = Field(0.5, ge=0, le=1)
    """An item's counts are divided by its popularity to this power."""
    history: int = Field(20, ge=1, le=1000)
    """The newest events of a query that count."""
    recency_power: NonNegativeFloat = 1.3
    """The n-th newest counts 1 / n ** recency_power."""
    neighbours: int = Field(500, ge=1, le=100_000)
    """Successors kept for each item."""


class BagConfig(ModelConfig):
    model = "ranking.blend:Bag"
    kind: str = "bag"
    member: Part
    size: int = Field(3, ge=1, le=100)
    """How many seeds are averaged."""
    first_seed: int = Field(0, ge=0)
    """Added to the run's seed. It keeps two bags of one model apart."""

    @property
    def needs_checks(self) -> bool:
        return self.member.needs_checks


class BlendConfig(ModelConfig):
    model = "ranking.blend:Blend"
    kind: str = "blend"
    members: dict[str, Part | None]
    """Null leaves an inherited one out."""
    weights: dict[str, NonNegativeFloat] | None = None
    """Null: learned on an inner fold."""
    evenness: float = Field(0.5, ge=0, le=1)
    """How far learned weights are drawn towards equal ones."""
    calibrations: dict[str, list[list[float]]] | None = None
    """For members whose scores are not probabilities: scores, and the probabilities for them. Null: learned."""

    @model_validator(mode="after")
    def _is_workable(self) -> Self:
        if not self.active:
            raise ValueError("a blend needs a member")
        if self.weights is not None:
            if not set(self.active) <= self.weights.keys() <= self.members.keys():
                raise ValueError(f"`weights` needs one number for each of: {', '.join(self.active)}")
            if not any(self.weights[name] for name in self.active):
                raise ValueError("a weight must be above 0")
        return self

    @property
    def active(self) -> dict[str, ModelConfig]:
        return {name: member for name, member in self.members.items() if member}

    @property
    def needs_checks(self) -> bool:
        unlearned = self.weights is None or self.calibrations is None
        return unlearned or any(member.needs_checks for member in self.active.values())
