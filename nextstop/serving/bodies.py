"""What the server is sent, and what it answers. The API's description is made of these."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr, model_validator

from datamodules.logs.log import MAX_SEQUENCE_LENGTH
from nextstop.settings import MAX_RECOMMENDATIONS

MAX_QUERIES = 1000
MAX_EVENTS = 10_000
MAX_ID_LENGTH = 1000

Id = StrictStr | StrictInt
ShortId = Annotated[StrictStr, Field(max_length=MAX_ID_LENGTH)] | StrictInt
Value = StrictStr | StrictInt | float | list[float] | None


class Body(BaseModel):
    """A part of a request. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class Query(Body):
    """One history, and what else is known about it."""

    history: list[Id] | None = Field(None, max_length=MAX_SEQUENCE_LENGTH, fail_fast=True)
    """Item ids, oldest first. Unknown ones are skipped. Without it, the history is what is known of `sequence`."""
    times: list[Value] | None = Field(None, fail_fast=True)
    """One for each item, written as in the training data. Where the run predicts steps, equal ones make a basket."""
    types: list[Id] | None = Field(None, fail_fast=True)
    """The type of each event, such as `view`."""
    weights: list[float] | None = Field(None, fail_fast=True)
    targets: list[StrictBool] | None = Field(None, fail_fast=True)
    """Whether each event meets the run's `--target`. It is not needed where the types tell."""
    fields: dict[str, Annotated[list[Value], Field(fail_fast=True)]] = Field(default_factory=dict, max_length=1000)
    """Side columns of the history: a value for each item."""
    context: dict[str, Value] = Field(default_factory=dict, max_length=1000)
    """What is known of the coming event, such as its `time`."""
    user: Id | None = None
    sequence: Id | None = None
    """The id that this history has in the training data, if it has one."""

    @model_validator(mode="after")
    def _has_one_history(self) -> Self:
        if self.history is not None:
            return self
        if self.sequence is None:
            raise ValueError("give `history` or `sequence`")
        if any(getattr(self, name) for name in Query.model_fields.keys() - {"sequence"}):
            raise ValueError("`sequence` without `history` takes no other field of a query")
        return self


class RankingOptions(Body):
    """How many items to recommend, and from which."""

    k: StrictInt = Field(10, ge=1, le=MAX_RECOMMENDATIONS)
    allowed: list[Id] | None = Field(None, fail_fast=True)
    """Recommend only among these."""
    excluded: list[Id] | None = Field(None, fail_fast=True)
    """Never recommend these."""


class SingleRequest(RankingOptions, Query):
    """The body of `/recommend`: one query and its options."""


class BatchRequest(RankingOptions):
    """The body of `/recommend/batch`: several queries that share their options."""

    queries: list[Query] = Field(max_length=MAX_QUERIES, fail_fast=True)


class Answer(BaseModel):
    """The recommended items for one query, best first, with their scores."""

    items: list[str]
    scores: list[float]


class Answers(BaseModel):
    """An answer for each query, in the order of the request."""

    results: list[Answer]


class Event(Body):
    """Something that has just happened."""

    sequence: ShortId
    item: ShortId
    time: StrictStr | StrictInt | StrictFloat
    """Written as in the training data."""
    type: ShortId | None = None
    """Such as `view`. It is needed if the run's `--target` goes by it."""
    weight: StrictInt | StrictFloat = 1
    target: StrictBool | None = None
    """Whether it meets the run's `--target`. It is not needed where the type tells."""
    user: ShortId | None = None


class EventBatch(Body):
    """The body of `/events`."""

    events: list[Event] = Field(max_length=MAX_EVENTS, fail_fast=True)


class Receipt(BaseModel):
    """How many events of a batch the journal took, and how many it had already."""

    added: int
    repeated: int
