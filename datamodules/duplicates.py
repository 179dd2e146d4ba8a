"""Events that a log holds twice, as after a retry or two overlapping exports."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from datamodules.cells import texts
from datamodules.vocabulary import scramble


def duplicates(
    table: pd.DataFrame, sequences: np.ndarray, items: np.ndarray, times: Sequence[np.ndarray]
) -> np.ndarray:
    """Mask of the rows that repeat an earlier row's sequence, item and time. `times` are the columns that order rows.

    Where most sequences have a single time, that time tells no events apart, so all other cells must be equal too.
    """
    keys = scramble(sequences, items)
    for values in times:
        keys = scramble(keys, values)
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    again = np.zeros(len(table), bool)
    if not len(repeated):
        return again
    suspects = np.flatnonzero(pd.Series(keys).isin(repeated))
    cells = [keys[suspects]]
    if _mostly_one_time(sequences, times):
        cells += [texts(column).to_numpy() for _, column in table.iloc[suspects].items()]
    again[suspects] = pd.DataFrame(dict(enumerate(cells))).duplicated()
    return again


def _mostly_one_time(sequences: np.ndarray, times: Sequence[np.ndarray]) -> bool:
    moments = pd.DataFrame(dict(enumerate(times))).groupby(sequences)
    one_time = (moments.min() == moments.max()).all(axis=1)
    return bool(one_time[moments.size() > 1].mean() > 0.5)
