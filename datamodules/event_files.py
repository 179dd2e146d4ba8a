"""Events as a folder of small Parquet files, in which a run keeps them.

`events.parquet` has a row for each event, `sequences.parquet` for each sequence, and `items.parquet`, where there was
an item table, for each item code. Side columns, traits and content go by their names, so a new one needs no new format.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from datamodules.events import Events, Schema
from datamodules.utils.arrays import offsets_of, prefixed
from datamodules.utils.compressed import read_compressed, write_compressed
from datamodules.utils.files import remove

EVENTS = "events.parquet"
SEQUENCES = "sequences.parquet"
ITEMS = "items.parquet"
EVENT_FILES = (EVENTS, SEQUENCES, ITEMS)


def write_events(events: Events, folder: Path) -> None:
    """Makes the folder anew, and writes the events into it."""
    remove(folder)
    folder.mkdir()
    tick = int(np.gcd.reduce(events.times)) or 1  # few clocks have a use for nanoseconds
    time_steps = events.piecewise(partial(_time_steps, tick=tick))
    per_event = {"items": events.items, "time_steps": time_steps, **prefixed("columns", events.columns)}
    write_compressed(per_event, folder / EVENTS, {"schema": events.schema.model_dump_json(), "tick": str(tick)})

    per_sequence = {"keys": events.keys, "lengths": events.lengths, **prefixed("traits", events.traits)}
    write_compressed(per_sequence, folder / SEQUENCES)

    if events.has_item_table:
        dates = {} if events.available_from is None else {"available_from": events.available_from}
        write_compressed(prefixed("content", events.content) | dates, folder / ITEMS)


def read_events(folder: Path) -> Events:
    """The events exactly as they were written."""
    per_event, metadata = read_compressed(folder / EVENTS)
    per_sequence, _ = read_compressed(folder / SEQUENCES)
    per_item = read_compressed(folder / ITEMS)[0] if (folder / ITEMS).exists() else {}
    derived = {"times": per_event["time_steps"], "offsets": offsets_of(per_sequence["lengths"])}
    schema = Schema.model_validate_json(metadata["schema"])
    in_steps = Events.from_arrays(schema, per_event | per_sequence | per_item | derived)
    tick = int(metadata["tick"])
    return replace(in_steps, times=in_steps.piecewise(lambda piece: piece.running_sums(piece.times) * tick))


def _time_steps(events: Events, tick: int) -> np.ndarray:
    """The ticks since the event before, or for a sequence's first event since 0. They compress better than times."""
    ticks = events.times // tick
    return np.where(events.positions > 0, np.diff(ticks, prepend=0), ticks)
