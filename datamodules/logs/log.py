"""A log as it was read: events, with the raw ids that belong to them."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from datamodules.events import Events, Queries
from datamodules.options import DataOptions
from datamodules.vocabulary import Vocabulary

MAX_SEQUENCE_LENGTH = 10_000
SYNTHETIC_TRIPS = "built-in synthetic trips"
SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""The data in a folder with this file is called synthetic in all output."""


@dataclass(frozen=True, eq=False)
class Log:
    """Events, with the raw ids and the flags that they were read by."""

    events: Events
    vocabulary: Vocabulary
    sequence_ids: np.ndarray
    """The raw id of each sequence of `events`."""
    queries: Queries
    """What `recommend` answers: a contest folder's own queries, or else the end of every sequence."""
    query_ids: np.ndarray
    options: DataOptions
    """The column flags that read this log again."""
    name: str
    """What to call the data in output. Synthetic data says so here."""
    notes: list[str] = field(default_factory=list)
    """What the user should hear about the reading: rows dropped, sequences cut, files missing."""
    form: str = ""
    """What kind of file it was taken for."""
    titles: np.ndarray = field(default_factory=lambda: np.array([], dtype=object))
    """By item code, where `--items` has a title or name column: the empty text for an item that has none."""
    has_item_table: bool = False
    """Whether `--items` was given."""
    sequence_type: pa.DataType | None = None
    """The type of the sequence ids' column. None if the source has no types, or the ids were made here."""
    item_type: pa.DataType | None = None
    """Likewise, of the items' column."""
