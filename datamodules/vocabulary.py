"""Raw ids at the edges, integer codes inside."""

import unicodedata
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd

from datamodules.utils.hashing import Ids, keys_of

NO_ITEM = -1
"""The code of an id that the vocabulary lacks, and the padding of a short list."""
FIRST_ROOM = 2**12
MOST_ADDED = 2**20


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


class GrowingVocabulary(Vocabulary):
    """A run's vocabulary with spare codes, which a server gives to new items one by one.

    Its length counts the spare ones and seldom changes, so tables by item need not be made again for each new one.
    """

    def __init__(self, base: Vocabulary, n_wanted: int = 0) -> None:
        super().__init__(np.append(base.ids, np.full(np.clip(4 * n_wanted, FIRST_ROOM, MOST_ADDED), "", object)))
        self.keys = keys_of(self.ids)
        self._base = base
        self._added: dict[str, int] = {}

    def including(self, ids: list[str]) -> "GrowingVocabulary":
        """Gives a code to each new id, within MOST_ADDED. It returns a larger copy if the spare codes run out."""
        unknown = dict.fromkeys(ids[row] for row in np.flatnonzero(self.encode(ids) == NO_ITEM))
        new = list(unknown)[: MOST_ADDED - len(self._added)]
        first = len(self._base) + len(self._added)
        if first + len(new) > len(self):
            return GrowingVocabulary(self._base, len(self._added) + len(new)).including([*self._added, *new])
        codes = range(first, first + len(new))
        self.ids[codes] = new
        self.keys[codes] = keys_of(new)
        self._added.update(zip(new, codes, strict=True))
        return self

    def encode(self, ids: Ids) -> np.ndarray:
        codes = self._base.encode(ids)
        rows = np.flatnonzero(codes == NO_ITEM)
        codes[rows] = [self._added.get(name, NO_ITEM) for name in np.asarray(ids, object)[rows]]
        return codes
