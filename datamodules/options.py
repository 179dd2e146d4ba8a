"""What a user or a spec says about how a log is read."""

import ast
import inspect
import textwrap
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

TIME = "time"
USER = "user"
# Columns of `Events` that the reader adds. The brackets keep them apart from a model's side columns.
TYPE = "<type>"
"""The key of each event's type."""
WEIGHT = "<weight>"
IS_TARGET = "<target>"
TIE_BREAKER = "<tie-breaker>"
"""A hash of the further time columns. Events that differ in it are not one step."""
ITEM_KEY = "<item>"
"""The key of each item's id, which tells apart the items that a run does not know."""

CONDITION_FLAGS = ("where", "target")
SplitName = Literal["time", "last", "folds", "none"]


class Options(BaseModel):
    """Typed, immutable settings. An unknown key is an error, and a field's docstring is its help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


@cache
def help_of(group: type[BaseModel]) -> dict[str, str]:
    """Each field's docstring. Pydantic could read these too, but would do so for every class at every start."""
    texts = {}
    for own in reversed(group.__mro__[: group.__mro__.index(BaseModel)]):
        with suppress(OSError, TypeError):  # a class from a notebook may have no source
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(own))).body
            for field, below in pairwise(ast.iter_child_nodes(definition)):
                match field, below:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = " ".join(text.split())
    return {name: field.description or texts.get(name, "") for name, field in group.model_fields.items()}


class Column(Options):
    """A side column that a model asks the reader for."""

    kind: Literal["categorical", "numeric", "vector", "time"]
    known: bool = False
    """Known before the event, like its date. Otherwise it describes the item, and is hidden with it."""


class DataOptions(Options):
    """The column flags. Each field is a flag of the commands that take `--data`."""

    sequence: str | None = None
    """Column that says which sequence (trip, session, user) a row belongs to. A,B joins two columns."""
    item: str | None = None
    """Column of the item to predict."""
    item_separator: str | None = None
    """What parts several items in one cell: a character, space, or none."""
    time: str | None = None
    """Column that orders the events. DATE,COLUMN adds a time of day or a tie-breaker; none keeps the rows' order."""
    user: str | None = None
    """Column of the person behind a sequence."""
    session_gap: str | None = None
    """Cut each user's events into trips at pauses longer than this, such as 30m or 2d."""
    where: list[str] = Field(default_factory=list)
    """Keep only the rows that meet a condition, such as event=view, 'rating>=4' or 'sku!~GIFT*'. May be repeated."""
    predict: str | None = None
    """What comes next: event, basket, or all items of a time such as 30d. Default: basket where times tie."""
    type: str | None = None
    """Column of the kind of event, such as view or purchase; or none. Default: one with a usual name."""
    target: list[str] = Field(default_factory=list)
    """Predict only the events that meet a condition, such as event=purchase. The rest are evidence. May be repeated."""
    weight: str | None = None
    """Column that weighs the events, such as a quantity."""
    time_format: str | None = None
    """How dates are written: day-first, month-first, year-first or a strptime pattern."""
    time_unit: str | None = None
    """What a numeric time counts: d, h, m, s, ms, us or ns; or count or fraction, which are no length of time."""
    decimal: str | None = None
    """Whether numbers such as 1,234 have a decimal comma or a decimal point: comma or point."""
    text_model: str | None = None
    """Sentence model (a name or folder for transformers) that embeds the text in --items."""
