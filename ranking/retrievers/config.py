"""Options of the retrievers."""

from typing import ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from datamodules.options import Options
from zoo.config import ModelConfig, Part, PositiveShare, Share
from zoo.vectors.config import VectorConfig


class PopularityConfig(ModelConfig):
    """The commonest items, whatever the history."""

    model = "ranking.retrievers.popularity:Popularity"
    kind: str = "popularity"
    half_life: float | None = Field(None, gt=0)
    """An event's weight halves over this share of a timed log, counted in events from its end. Null: plain counts."""
    decay: PositiveShare | None = Field(None, exclude_if=lambda decay: decay is None)
    """The factor on an event for each later step of its sequence. It finds what is recent in a log without dates."""


class TransitionsConfig(ModelConfig):
    """The items that most often follow a history's newest items."""

    model = "ranking.retrievers.transitions:Transitions"
    kind: str = "transitions"
    window: int = Field(20, ge=1, le=1000)
    """A pair is an event and one of its own step or of so many after it."""
    gap_power: NonNegativeFloat = 0.6
    """A pair counts 1 / gap ** gap_power."""
    backward: float = Field(0.15, ge=0, le=1)
    """What a pair counts in the opposite direction, relative to its own."""
    source_power: float = Field(0.5, ge=0, le=1)
    """An item's counts are divided by its popularity to this power."""
    history: int = Field(20, ge=1, le=1000)
    """The newest steps of a query that count."""
    recency_power: NonNegativeFloat = 1.3
    """The n-th newest counts 1 / n ** recency_power."""
    neighbours: int = Field(500, ge=1, le=100_000)
    """Successors kept for each item."""


class RecentConfig(ModelConfig):
    """Base of the options of counts that fade with time."""

    half_life: PositiveFloat | None = None
    """The time in which an event's weight halves, in seconds or counts. Null: the best of ten on the newest events."""


class TrendingConfig(RecentConfig):
    """The items that were commonest lately, whatever the history."""

    model = "ranking.retrievers.recent:Trending"
    kind: str = "trending"


class RecentPairsConfig(RecentConfig):
    """The items that have lately followed a history's newest items."""

    model = "ranking.retrievers.recent:RecentPairs"
    kind: str = "recent_pairs"
    history: int = Field(4, ge=1, le=100)
    """The newest events of a query that count."""
    decay: PositiveShare = 0.4
    """The factor on one of them for each later step."""


class BuyAgainConfig(ModelConfig):
    """The history's own items, by their decayed counts and their rates of being rebought."""

    model = "ranking.retrievers.buy_again:BuyAgain"

    kind: str = "buy_again"
    decay: PositiveShare | None = None
    """The factor on an event for each step since. Null: the best of a few on the training sequences' last steps."""
    rate_power: NonNegativeFloat = 0.5
    """A count is multiplied by the rates at which its item and its kind of event lead to a repeat, to this power."""
    weight_power: Share | None = None
    """An event counts by its `--weight` to this power. Null: chosen like `decay`, as bulk orders can drown habits."""
    evidence: Share = 1.0
    """The factor on an event that is no target."""


class SimilarUsersConfig(ModelConfig):
    """The recent items of the sequences that are most like the history."""

    model = "ranking.retrievers.similar_users:SimilarUsers"

    kind: str = "similar_users"
    neighbours: int = Field(200, ge=1, le=10_000)
    """How many sequences have a say."""
    decay: PositiveShare = 0.9
    """In comparing sequences, the factor on an event for each later step."""
    half_life: PositiveFloat = 0.3
    """What a neighbour offers fades by half over this share of the log's events; without dates, with each step."""


class Fading(Options):
    """A weight that falls with the distance between two events, in steps and in time."""

    decay: PositiveShare = 0.9
    """The factor for each further step."""
    step_floor: Share = 0.5
    """The least that steps leave of the weight."""
    time_floor: Share = 0.5
    """The least that time leaves of it, by 1 / (1 + gap / time_scale). At 1, time plays no part."""


class Factor(Options):
    """A model whose item vectors multiply a similarity by ((1 + cosine) / 2) ** power."""

    model: Part
    power: NonNegativeInt = 1


class ItemCFConfig(ModelConfig):
    """Item-to-item similarity from co-occurrence, optionally times the similarities of item vectors."""

    model: ClassVar[str] = "ranking.retrievers.item_cf:ItemCF"

    kind: Literal["item_cf"] = "item_cf"
    neighbours: PositiveInt = 500
    """Kept for each item."""
    window: PositiveInt = 200
    """The most steps between the two events of a pair."""
    pairs: Fading = Fading()
    """The weight of a pair of events in one sequence."""
    backward: Share = 0.8
    """Weight of a pair whose neighbour came first."""
    popularity_power: NonNegativeFloat = 0.2
    """A similarity is divided by the product of the two items' counts, to this power."""
    time_scale: PositiveFloat | None = None
    """The gap that halves a weight, in seconds, counts, or billionths of a fraction. Null: ten median gaps."""
    embeddings: dict[str, Factor | None] = Field(default_factory=dict)
    """Null leaves an inherited one out."""
    content: dict[str, NonNegativeInt] = Field(default_factory=dict)
    """The power of each kind of content (text, image, attributes, vectors) that counts where the log has it."""
    history: PositiveInt = 50
    """The newest steps of a query that count."""
    recency: Fading = Fading()
    """The weight of a query's event, by its distance from the last one. The time factor is squared."""
    rarity_floor: PositiveShare = 1.0
    """A score is multiplied by max(rarity_floor, 1 / (1 + count)) squared, relative to a common item's."""
    novelty_floor: PositiveShare = 1.0
    """And by max(novelty_floor, 1 / (1 + gap / time_scale)), from the item's first event to the query's last."""


class ContentConfig(VectorConfig):
    """The items whose content is nearest to a history's, whether or not anyone has chosen them yet."""

    model: ClassVar[str] = "ranking.retrievers.content:ContentNeighbours"

    kind: Literal["content"] = "content"
