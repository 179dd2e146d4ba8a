"""A log as it was read: events, with the raw ids that belong to them."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.events import Events, Queries
from datamodules.options import DataOptions
from datamodules.tables.time_scales import SCALES
from datamodules.vocabulary import Vocabulary

MAX_SEQUENCE_LENGTH = 10_000
SYNTHETIC_TRIPS = "built-in synthetic trips"
SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""The data in a folder with this file is called synthetic in all output."""

type SequenceIds = np.ndarray | pd.api.extensions.ExtensionArray
"""Texts. A table's are held by Arrow, and mapped from disk if they are many."""


@dataclass(frozen=True, eq=False)
class Log:
    """Events, with the raw ids and the flags that they were read by."""

    events: Events
    vocabulary: Vocabulary
    sequence_ids: SequenceIds
    """The raw id of each sequence of `events`."""
    queries: Queries
    """What `recommend` answers: a contest folder's own queries, or else the end of every sequence."""
    query_ids: SequenceIds
    options: DataOptions
    """The column flags that read this log again."""
    name: str
    """What to call the data in output. Synthetic data says so here."""
    notes: list[str] = field(default_factory=list)
    """What the user should hear about the reading: rows dropped, sequences cut, files missing."""
    form: str = ""
    """What kind of file it was taken for."""
    goal_reason: str = "as the layout has it"
    """Why the events that share a time are a step, or are not."""
    titles: np.ndarray = field(default_factory=lambda: np.array([], dtype=object))
    """By item code, where `--items` has a title or name column: the empty text for an item that has none."""
    has_item_table: bool = False
    """Whether `--items` was given."""
    item_table: pd.DataFrame | None = None
    """Its rows, with the column of ids first, so that an update can add to them."""
    sequence_type: pa.DataType | None = None
    item_type: pa.DataType | None = None
    """The types that the ids came in, if the source has types."""

    def time_text(self, time: int) -> str:
        """A time as users write it: a date in UTC, or a plain number."""
        if self.events.schema.clock == "date":
            return str(np.datetime64(time, "ns").astype("datetime64[s]"))
        return f"{time / SCALES[self.options.time_unit or 'count']:,.10g}"

    @property
    def goal_text(self) -> str:
        """What is predicted, in a few words."""
        goal = self.events.goal
        coming = "the items of the next step" if goal.steps else "the next event"
        if goal.window is not None:
            coming = f"all items of the next {self.options.predict}"
        return f"{coming} with {', '.join(goal.target)}" if goal.target else coming
