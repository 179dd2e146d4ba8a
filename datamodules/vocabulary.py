"""Raw ids at the edges, integer codes inside."""

import unicodedata
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from datamodules.utils.hashing import Ids, keys_of

NO_ITEM = -1
"""The code of an id that the vocabulary lacks, and the padding of a short list."""


class Vocabulary:
    """Maps a run's item ids to integer codes. Codes follow the ids' hashes, not row order or alphabetical order.

    Items that an update adds come after all the others, so a code never changes.
    """

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids

    @classmethod
    def of(cls, ids: Ids) -> Self:
        """The vocabulary of the distinct values in `ids`."""
        distinct = pd.unique(np.asarray(ids, dtype=object))
        return cls(distinct[np.argsort(keys_of(distinct), kind="stable")])

    def extended(self, ids: np.ndarray) -> "Vocabulary":
        """This vocabulary, followed by those of the ids that it lacks."""
        added = Vocabulary.of(ids[self.encode(ids) == NO_ITEM])
        return Vocabulary(np.concatenate([self.ids, added.ids]))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _index(self) -> pd.Index:
        """An earlier release kept ids in any Unicode form. Those that can be are found by the composed one."""
        index = pd.Index(self.ids, dtype=object)
        if all(map(str.isascii, self.ids)):
            return index
        composed = index.map(partial(unicodedata.normalize, "NFC"))
        return composed.where(~composed.duplicated(keep=False), index).astype(object)

    def encode(self, ids: Ids) -> np.ndarray:
        """The int32 code of each id, or NO_ITEM."""
        return self._index.get_indexer(pd.Index(ids, dtype=object)).astype(np.int32)
