"""Events that a log holds twice, as after a retry or two overlapping exports."""

import numpy as np
import pandas as pd

from datamodules.logs.event_rows import IN_LIST, EventRows
from datamodules.logs.goals import times_cannot_order
from datamodules.logs.rows import LogRows
from datamodules.tables.column_roles import is_row_number, normalised
from datamodules.tables.values import texts
from datamodules.utils import disk
from datamodules.utils.hashing import hash64, keys_of


def duplicates(rows: LogRows, events: EventRows) -> np.ndarray:
    """Mask of the rows that repeat an earlier one in every column. They must be in order, and come from `events`."""
    suspects = disk.joined(_suspects(rows, piece) for piece, _ in rows.pieces())
    if not suspects.any():
        return suspects
    rest = _other_columns(rows, suspects, events)

    def within(piece: slice, offsets: np.ndarray, has_single_times: bool) -> np.ndarray:
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        origins = rows.origins[piece]
        involved = np.flatnonzero(np.isin(owners, owners[suspects[piece]]))
        involved = involved[np.argsort(origins[involved])]  # in the order of the file
        keys = hash64(_event_keys(rows, piece.start + involved), rest[origins[involved]])
        copies = np.zeros(len(owners), bool)
        copies[involved] = _plain_copies(keys, owners[involved]) if has_single_times else pd.Index(keys).duplicated()
        return copies

    copies = disk.joined(within(*piece, has_single_times=False) for piece in rows.pieces())
    # The times are judged without the copies, as a lone event that is logged twice is no session with a single time.
    originals = rows.take(disk.rows_where(disk.piecewise(np.logical_not, copies))) if copies.any() else rows
    if not times_cannot_order(originals, events.roles, events.options):
        return copies
    return disk.joined(within(*piece, has_single_times=True) for piece in rows.pieces())


def _event_keys(rows: LogRows, chosen: np.ndarray) -> np.ndarray:
    """A hash of the sequence, the item and the time of each of these rows."""
    keys = hash64(rows.keys[chosen], rows.items[chosen])
    for values in (rows.times.values, *rows.ties):
        keys = hash64(keys, values[chosen])
    return keys


def _suspects(rows: LogRows, piece: slice) -> np.ndarray:
    """Mask of the rows that share their sequence, item and time with another."""
    ties_next = (np.diff(rows.keys[piece]) == 0) & (np.diff(rows.times.values[piece]) == 0)
    tied = np.append(ties_next, False) | np.append(False, ties_next)
    keys = _event_keys(rows, piece.start + np.flatnonzero(tied))
    tied[tied.copy()] = pd.Index(keys).duplicated(keep=False)
    return tied


def _other_columns(rows: LogRows, suspects: np.ndarray, events: EventRows) -> np.ndarray:
    """By origin, a hash of the suspects' other cells. Only now are those columns read."""
    hashes = disk.zeros(len(rows.places.numbers), np.int64)
    compared = [*events.roles.sequence, events.roles.item, *events.roles.times]
    names = [str(name) for name, column in events.head.items() if name not in compared and not _numbers_rows(column)]
    names += [IN_LIST] if events.has_untimed_lists else []
    if not names:
        return hashes
    is_suspect = disk.zeros(len(hashes), bool)
    for piece in disk.pieces(len(rows)):
        is_suspect[rows.origins[piece]] = suspects[piece]
    start = 0
    for cells in events.pieces(names):
        chosen = np.flatnonzero(is_suspect[start : start + len(cells)])
        for name, column in cells.items():
            if name in names:
                hashes[start + chosen] = hash64(hashes[start + chosen], keys_of(texts(column.iloc[chosen])))
        start += len(cells)
    return hashes


def _numbers_rows(column: pd.Series) -> bool:
    """Whether the column only numbers the rows, as an index or an event's id does, and so tells no events apart."""
    if is_row_number(str(column.name)):
        return True
    is_named_so = normalised(column.name).endswith(("id", "row", "number", "num", "line", "offset"))
    return is_named_so and texts(column).is_unique


def _plain_copies(keys: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """Mask of the copies where times cannot tell: a row equal to the one before, or a whole session repeated.

    Where a session has only a date, A, B, A is a real return to A.
    """
    by_sequence = pd.Series(keys).astype("Int64").groupby(sequences)
    at_once = (by_sequence.shift() == keys).fillna(False).to_numpy(bool)

    positions = by_sequence.cumcount().to_numpy()
    half = by_sequence.transform("size").to_numpy(np.int64) // 2
    # In a session that is logged twice, each row of the second half equals the row at that position of the first.
    in_both_halves = pd.Series(hash64(keys, positions % half.clip(min=1))).duplicated()
    is_doubled = in_both_halves.groupby(sequences).transform("mean").to_numpy() == 0.5
    return at_once | (is_doubled & (positions >= half))
