"""What a ranker's fit found out."""

from pydantic import BaseModel, Field

from ranking.features.archive import Period
from zoo.contract import State


class Comparison(BaseModel):
    """The run's metric on queries that neither the boosters nor the sources learned from."""

    ranker: float
    sources: dict[str, float]


class RankerState(State):
    """Serving needs `fallback` and the first four fields here. The rest is for the report."""

    columns: list[str] = Field(default_factory=list)
    """The features' columns that the boosters read, in order."""
    median_degrees: list[float] = Field(default_factory=list)
    fields: list[str] = Field(default_factory=list)
    """What the features read of a query, beyond its items."""
    period: Period | None = None
    """None in the runs of release 0.2 and before."""

    booster_events: int | None = None
    """The length of the log when the boosters were trained. None in the runs of release 0.4 and before."""
    recall: dict[str, float] = Field(default_factory=dict)
    """Of each source's candidates, on the inner fold."""
    training_queries: int = 0
    """Those with a target among their candidates."""
    screening: dict[str, float] = Field(default_factory=dict)
    """Each column's Mean Variance Index."""
    importances: dict[str, float] = Field(default_factory=dict)
    checks: Comparison | None = None
    """On the validation queries. Saved runs know it by this name."""
    rare_curve: list[dict[str, float]] = Field(default_factory=list)
