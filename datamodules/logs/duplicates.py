"""Events that a log holds twice, as after a retry or two overlapping exports."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from datamodules.tables.column_roles import is_row_number, normalised
from datamodules.tables.values import texts
from datamodules.utils.hashing import hash64, keys_of


def duplicates(
    table: pd.DataFrame, sequences: np.ndarray, items: np.ndarray, times: Sequence[np.ndarray], read: Iterable[str]
) -> np.ndarray:
    """Mask of the rows that repeat an earlier one. The arrays hold the values of the columns named in `read`.

    A column that only numbers the rows, such as an index or an event's id, tells no events apart.
    """
    keys = hash64(sequences, items)
    for values in times:
        keys = hash64(keys, values)
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if not len(repeated):
        return np.zeros(len(table), bool)
    suspects = np.flatnonzero(pd.Series(keys).isin(repeated))
    for _, column in table.drop(columns=list(read)).items():
        if not _numbers_rows(column):
            keys[suspects] = hash64(keys[suspects], keys_of(texts(column.iloc[suspects])))
    if _mostly_one_time(sequences, times):
        return _plain_copies(keys, sequences)
    return pd.Series(keys).duplicated().to_numpy()


def _numbers_rows(column: pd.Series) -> bool:
    """Whether the column only numbers the rows."""
    if is_row_number(str(column.name)):
        return True
    is_named_so = normalised(column.name).endswith(("id", "row", "number", "num", "line", "offset"))
    return is_named_so and texts(column).is_unique


def _mostly_one_time(sequences: np.ndarray, times: Sequence[np.ndarray]) -> bool:
    """Whether most sequences of several events give all their events the same time."""
    moments = pd.DataFrame(dict(enumerate(times))).groupby(sequences)
    one_time = (moments.min() == moments.max()).all(axis=1)
    return bool(one_time[moments.size() > 1].mean() > 0.5)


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
