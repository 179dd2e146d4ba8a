"""Options of the two-stage ranker."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datamodules.options import Options
from zoo.config import ModelConfig, Part, PositiveShare, Share

if TYPE_CHECKING:
    from ranking.features.registry import RegisteredFeature


class SourceConfig(Options):
    """A model whose score and rank are features, and which may propose candidates."""

    model: Part
    candidates: NonNegativeInt = 0
    """How many items it proposes for each query."""
    reads: Literal["history", "later", "shifted"] = "history"
    """For contests: the sequence's events after the query, nearest last; or those moved before the history."""
    needs: Literal["content", "times", "repeats", "sets", "live"] | None = None
    """It is left out on a log without this. `live` is the time split."""


class BoosterConfig(Options):
    """A family of boosted trees: one model on each sample, averaged."""

    library: Literal["catboost", "lightgbm"]
    objective: Literal["binary", "softmax", "lambdarank"] = "binary"
    """`softmax` and `lambdarank` are listwise. CatBoost's counterpart of lambdarank is YetiRank."""
    weight: NonNegativeFloat = 1.0
    """In the blend. At 0 the family is not trained."""
    trees: PositiveInt = 300
    learning_rate: PositiveShare = 0.05
    depth: int = Field(6, ge=1, le=16)
    leaves: int = Field(31, ge=2)
    """LightGBM only, like `leaf_rows`, `row_share` and `dart`."""
    leaf_rows: PositiveInt = 20
    row_share: PositiveShare = 0.8
    dart: bool = False
    feature_share: PositiveShare = 0.8
    l2: NonNegativeFloat = 1.0


class Sampling(Options):
    """The rows that the boosters learn from. Only queries with a target among their candidates give any."""

    levels: PositiveInt | None = 1
    """How many inner folds give training queries, each inside the last. The sources are fitted again for each.

    Null: one where every event is a query. Baskets, windows and targets give fewer, and get up to five.
    """
    queries: PositiveInt = 50_000
    """The most training queries, over all those folds. Where they have n targets each, it is divided by sqrt(n)."""
    samples: PositiveInt = 1
    """Each has every target, with negatives of its own."""
    negatives: PositiveInt = 100
    """For a query with one target among its candidates, in one sample. With n it gets sqrt(n) times as many."""
    hardness: NonNegativeFloat = 1.0
    """A negative is drawn with weight (10 + its place among the candidates) ** -hardness. The loss undoes the bias."""
    rare_weight: PositiveFloat = 1.0
    """Weight of a query whose target is rare: seen no more often than the median target."""
    bare_share: Share = 0.1
    """Of the queries of a log with times, so many are cut down to their items, so that the ranker can do without."""
    keep_rows: bool = True
    """Leave the rows in the finished run, for `--overwrite` to reuse. A row takes four bytes for each column."""


class Adjustment(Options):
    """Factors on the final score that favour rarely seen items."""

    floor: PositiveShare = 1.0
    """A score is multiplied by max(floor, 1 / ln(count + 2)). At 1 this is off."""
    rare_boost: float = Field(1.0, ge=1)
    """The factor for items seen no more often than the median target. The run holds its measured trade-off."""


class RankerConfig(ModelConfig):
    """Candidates from several sources, ranked by boosted trees that learn on inner folds."""

    model: ClassVar[str] = "ranking.ranker.model:Ranker"

    kind: Literal["ranker"] = "ranker"
    sources: dict[str, SourceConfig | None]
    """Null leaves an inherited one out."""
    candidates: PositiveInt = 1000
    """The most that a query keeps, by the sum of their reciprocal ranks in the sources' lists."""
    features: dict[str, bool]
    """Which feature functions are used. One that needs something which the log lacks drops out."""
    screen: PositiveInt | None = None
    """Of the columns that tell candidates apart, keep the so many with the highest Mean Variance Index."""
    sampling: Sampling = Sampling()
    boosters: dict[str, BoosterConfig]
    shortlist: PositiveInt = 100
    """One model ranks all candidates (CatBoost's, which is fastest), and the whole blend ranks its best so many."""
    adjustment: Adjustment = Adjustment()
    check_share: float = Field(0.1, ge=0, lt=1)
    """The share of queries that validate the boosters. If under 1,000, `fallback` cross-validates on all instead."""
    fallback: bool = False
    """Answer with the best source unless the ranker beats it on the validation queries."""
    contest: bool = False
    """Read what follows a query: its sequence's later events, later counts, and which items the contest offers it."""

    @model_validator(mode="after")
    def _is_workable(self) -> Self:
        sources = [source for source in self.sources.values() if source]
        if not any(source.candidates and not source.needs and source.reads == "history" for source in sources):
            raise ValueError("a source that reads the history and has no `needs` must propose `candidates`")
        if not self.contest and any(source.reads != "history" for source in sources):
            raise ValueError("a source that reads events after the query needs `contest: true`")
        if not any(booster.weight for booster in self.boosters.values()):
            raise ValueError("a booster must have a `weight` above 0")
        if not any(self.features.values()):
            raise ValueError("at least one of `features` must be true")
        if self.fallback and not self.check_share:
            raise ValueError("`fallback` needs a `check_share` above 0")
        return self

    @property
    def reads_past_query(self) -> bool:
        return self.contest or super().reads_past_query

    def find_features(self) -> dict[str, "RegisteredFeature"]:
        """The features that are switched on. An unknown one is an error only here, once plugins are loaded."""
        from ranking.features.registry import find  # which loads numba, and a spec must be quick to read

        return find([name for name, used in self.features.items() if used], self.contest)

    def code(self) -> list[Any]:
        return [*super().code(), *(feature.function for feature in self.find_features().values())]
