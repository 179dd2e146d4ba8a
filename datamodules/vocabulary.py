"""Raw ids at the edges, integer codes inside."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import pandas as pd

UNKNOWN = -1

Ids: TypeAlias = Sequence[str] | np.ndarray | pd.Series | pd.Index


def keys_of(ids: Ids) -> np.ndarray:
    """A stable int64 hash of each text. Sequences and categorical values go by these keys."""
    return pd.util.hash_array(np.asarray(ids, dtype=object), categorize=False).view(np.int64)


def scramble(keys: np.ndarray, salt: int | np.ndarray = 0) -> np.ndarray:
    """A seeded, non-negative draw for each key that depends on no other key (SplitMix64's mixer)."""
    salts = np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)
    mixed = keys.astype(np.uint64) + salts * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)


def positions_in(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key stands in a sorted table, or UNKNOWN."""
    if not len(table):
        return np.full(keys.shape, UNKNOWN)
    found = np.searchsorted(table, keys).clip(max=len(table) - 1)
    return np.where(table[found] == keys, found, UNKNOWN)


class Vocabulary:
    """The item ids of a run. Codes follow the ids' hashes, so neither row order nor spelling shows in them."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    @classmethod
    def of(cls, ids: Ids) -> Self:
        distinct = pd.unique(np.asarray(ids, dtype=object))
        return cls(distinct[np.argsort(keys_of(distinct), kind="stable")])

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.ids, dtype=object)

    def encode(self, ids: Ids) -> np.ndarray:
        """The int32 code of each id, or UNKNOWN."""
        return self._index.get_indexer(pd.Index(ids, dtype=object)).astype(np.int32)
