"""Events that a log holds twice, as after a retry or two overlapping exports."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from datamodules.cells import texts
from datamodules.names import fold, is_row_number
from datamodules.vocabulary import scramble


def duplicates(table: pd.DataFrame, codes: Sequence[np.ndarray], coded: Iterable[str]) -> np.ndarray:
    """Mask of the rows that repeat an earlier one. `codes` are the values of the columns `coded`, as integers.

    A column that only numbers the rows, such as an index or an event's id, tells no events apart.
    """
    keys = np.zeros(len(table), np.int64)
    for values in codes:
        keys = scramble(keys, values)
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    again = np.zeros(len(table), bool)
    if not len(repeated):
        return again
    suspects = np.flatnonzero(pd.Series(keys).isin(repeated))
    others = [column for _, column in table.drop(columns=list(coded)).items() if not _numbers_rows(column)]
    cells = [keys[suspects], *(texts(column.iloc[suspects]).to_numpy() for column in others)]
    again[suspects] = pd.DataFrame(dict(enumerate(cells))).duplicated()
    return again


def _numbers_rows(column: pd.Series) -> bool:
    return is_row_number(str(column.name)) or (fold(column.name).endswith("id") and texts(column).is_unique)
