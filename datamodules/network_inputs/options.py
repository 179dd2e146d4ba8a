"""How events become a network's batches."""

from typing import Literal

from pydantic import Field, field_validator

from datamodules.errors import unknown
from datamodules.options import Column, Options


class InputOptions(Options):
    """The part of a network's spec that decides what it is fed."""

    max_length: int = Field(50, ge=1, le=2048)
    """The most steps (events, or baskets) that a prediction looks back on. A longer sequence trains in pieces."""
    objective: Literal["causal", "masked"] = "causal"
    """Predict each event from those before it, or hide some events and predict them from both sides."""
    mask_rate: float | None = Field(None, gt=0, lt=1)
    """The share of events that the masked objective hides. Null: 0.2 on trips, where each stop matters, else 0.4."""
    batch_size: int | None = Field(None, ge=2, le=2**20)
    """Slots (events, or baskets) a batch, over all devices together. Null: a 128th of the log, from 256 to 4,096."""
    loss: Literal["auto", "exact", "sampled"] = "auto"
    """Softmax over the catalogue, or over shared negatives. `auto` samples above four times `negatives` items."""
    negatives: int = Field(4096, ge=1, le=2**20)
    """How many negatives a step of the sampled softmax shares."""
    rare: int | None = Field(0, ge=0)
    """Items seen at most this often share one id and are never recommended. Null: chosen for trips, else 0."""
    reverse: bool | None = False
    """Also train on every finished sequence backwards. Null: only on trips."""
    features: dict[str, Column | None] = Field(default_factory=dict)
    """Side columns of the log to feed in, by name. Declare `time` to switch the calendar features on."""
    trip_features: bool = False
    """Feed in each built-in trip feature whose columns the log has."""
    without: list[str] = Field(default_factory=list)
    """Built-in trip features to leave out."""
    region_column: str = "hotel_country"
    """The categorical column that places an item, for the trip features."""
    end_column: str = "checkout"
    """The time column at which a stay ends, for the trip features."""
    embed_counts: bool | None = False
    """Embed each value of the whole-number trip features, such as nights and position. Null: only on trips."""
    user_embedding: bool = False
    """Add a learned vector for each sequence id to the network's output."""

    @field_validator("without")
    @classmethod
    def _are_built_in(cls, names: list[str]) -> list[str]:
        for name in names:
            from datamodules.network_inputs.recipes import recipes  # which loads pandas, and few specs need it

            if name not in recipes():
                raise ValueError(str(unknown("trip feature", name, recipes())).removesuffix("."))
        return names
