"""Options of bags and blends."""

from typing import Self

from pydantic import Field, NonNegativeFloat, model_validator

from zoo.config import ModelConfig, Part


class BagConfig(ModelConfig):
    """One model, fitted with several seeds and averaged."""

    model = "ranking.blends.models:Bag"
    kind: str = "bag"
    member: Part
    size: int = Field(3, ge=1, le=100)
    """How many seeds are averaged."""
    first_seed: int = Field(0, ge=0)
    """Added to the run's seed. It keeps two bags of one model apart."""

    @property
    def needs_validation(self) -> bool:
        return self.member.needs_validation


class BlendConfig(ModelConfig):
    """A weighted sum of different models' probabilities."""

    model = "ranking.blends.models:Blend"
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
        """The members that are not null."""
        return {name: member for name, member in self.members.items() if member}

    @property
    def needs_validation(self) -> bool:
        unlearned = self.weights is None or self.calibrations is None
        return unlearned or any(member.needs_validation for member in self.active.values())
