"""Hashes that are the same in every process and release. Saved runs depend on them."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

type Ids = Sequence[str] | np.ndarray | pd.Series | pd.Index


def keys_of(ids: Ids) -> np.ndarray:
    """A stable int64 hash of each text. Sequences and categorical values go by these keys."""
    return pd.util.hash_array(np.asarray(ids, dtype=object), categorize=False).view(np.int64)


def hash64(keys: np.ndarray, salt: int | np.ndarray = 0) -> np.ndarray:
    """A non-negative pseudo-random int64 for each key, which depends only on it and the salt (SplitMix64's mixer)."""
    salts = np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)
    mixed = keys.astype(np.uint64) + salts * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> np.uint64(31))) >> np.uint64(1)).astype(np.int64)


def fingerprint(arrays: Mapping[str, np.ndarray], *texts: str) -> str:
    """A short hex digest of the texts and of the arrays' names, shapes and bytes."""
    digest = hashlib.sha256("\0".join(texts).encode())
    for name in sorted(arrays):
        digest.update(f"{name}{arrays[name].shape}".encode())
        digest.update(np.ascontiguousarray(arrays[name]).data)
    return digest.hexdigest()[:20]
