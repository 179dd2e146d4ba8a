"""Rows of different lengths, such as each query's targets."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd

from datamodules.utils import disk
from datamodules.utils.arrays import Selection, offsets_of, select, spans


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row `r` owns `values[offsets[r]:offsets[r + 1]]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, sizes: np.ndarray) -> Self:
        return cls(values, offsets_of(sizes))

    @classmethod
    def singles(cls, values: np.ndarray) -> Self:
        """A row for each value."""
        return cls.of(values, disk.full(len(values), 1, np.int8))

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """The parts' rows, one after another."""
        values, sizes = disk.GrowingArray(), disk.GrowingArray()
        for part in parts:
            values.append(part.values)
            sizes.append(part.sizes)
        return cls.of(values.finish(), sizes.finish())

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        """It undoes `as_column`."""
        if column.dtype != object or column.empty:
            return cls.singles(column.to_numpy())
        return cls.of(np.concatenate(column.tolist()), column.map(len).to_numpy())

    def as_column(self) -> np.ndarray | list[np.ndarray]:
        """For a table: a plain column if every row has one value, and else a list a row."""
        if (self.sizes == 1).all():
            return self.values
        return [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def sizes(self) -> np.ndarray:
        return disk.piecewise(np.subtract, self.offsets[1:], self.offsets[:-1])

    @cached_property
    def owners(self) -> np.ndarray:
        """The row of each value."""
        return np.arange(len(self)).repeat(self.sizes)

    @property
    def firsts(self) -> np.ndarray:
        """Each row's first value. No row may be empty."""
        return self.values[self.offsets[:-1]]

    def take(self, rows: Selection) -> "Ragged":
        sizes = select(self.sizes, rows)
        return Ragged.of(disk.taken(self.values, spans(select(self.offsets[:-1], rows), sizes)), sizes)

    def where(self, keep: np.ndarray) -> "Ragged":
        """The values within a mask, without the rows that are left empty."""
        sizes = np.bincount(self.owners[keep])
        return Ragged.of(self.values[keep], sizes[sizes > 0])

    def with_values(self, values: np.ndarray) -> "Ragged":
        return Ragged(values, self.offsets)

    def padded(self, filler: float) -> np.ndarray:
        """The rows as a matrix."""
        is_filled = np.arange(self.sizes.max(initial=1)) < self.sizes[:, None]
        matrix = np.full(is_filled.shape, filler, self.values.dtype)
        matrix[is_filled] = self.values
        return matrix
