"""Flat arrays with offsets, and named arrays on disk."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from datamodules.utils import disk

ABSENT = -1
Selection = np.ndarray | slice

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
"""By the names that safetensors gives them."""


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of consecutive runs of these lengths starts, followed by their total: [2, 3] gives [0, 2, 5]."""
    offsets = disk.GrowingArray()
    total = np.zeros(1, np.int64)
    offsets.append(total)
    for piece in disk.pieces(len(lengths)):
        ends = total + lengths[piece].cumsum(dtype=np.int64)
        offsets.append(ends)
        total = ends[-1:]
    return offsets.finish()


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices start, start + 1, ... of every span, one span after another."""
    return disk.joined(spans_in_pieces(starts, lengths, offsets_of(lengths)))


def spans_in_pieces(starts: np.ndarray, lengths: np.ndarray, offsets: np.ndarray) -> Iterator[np.ndarray]:
    """The pieces of `spans`, given `offsets_of(lengths)`."""
    for piece in disk.whole_sequences(offsets):
        shifts = starts[piece] - offsets[piece]
        yield np.arange(offsets[piece.start], offsets[piece.stop]) + shifts.repeat(lengths[piece])


def stable_order(codes: np.ndarray) -> np.ndarray:
    """The stable argsort of codes below 2**31. Sorting each with its index packed in is several times quicker."""
    packed = np.arange(len(codes))
    packed |= np.left_shift(codes, 32, dtype=np.int64)
    packed.sort()
    return packed.astype(np.uint32)


def select(values: np.ndarray, rows: Selection) -> np.ndarray:
    """`values[rows]`, for a slice, a mask or indices."""
    if isinstance(rows, slice):
        return values[rows]
    rows = np.asarray(rows)
    return disk.taken(values, disk.rows_where(rows) if rows.dtype == bool else rows)


def padded(values: np.ndarray, length: int, filler: object = 0) -> np.ndarray:
    """The rows, with more of `filler` if they are fewer than `length`."""
    if len(values) >= length:
        return values
    return np.concatenate([values, np.full((length - len(values), *values.shape[1:]), filler, values.dtype)])


def pick(arrays: Mapping[str, np.ndarray], rows: Selection) -> dict[str, np.ndarray]:
    """The same rows of every array."""
    return {name: select(values, rows) for name, values in arrays.items()}


def prefixed(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays, each renamed to `prefix.name`."""
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def section(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays named `prefix.name`, by `name`. It undoes `prefixed`."""
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}


def save_arrays(arrays: Mapping[str, np.ndarray], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Writes a safetensors file with the permissions that any new file would get."""
    path.touch()
    usual_mode = path.stat().st_mode  # safetensors leaves a file that only its owner can read
    path.unlink()  # it writes by renaming, and ext4 flushes a file that replaces another
    try:
        save_file({name: np.asarray(values, order="C") for name, values in arrays.items()}, path, metadata)
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None
    path.chmod(usual_mode)


def map_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a file, paged in as they are used. safetensors checks the file, but could only copy from it."""
    with safe_open(path, "numpy") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        content = np.asarray(np.memmap(path, mode="c"))
        # The file holds the header's length in 8 bytes, the header, and then the arrays without gaps.
        header_length = int(content[:8].view("<u8")[0])
        start = 8 + header_length
        arrays = {}
        for name, stored in slices.items():
            arrays[name] = np.ndarray(stored.get_shape(), DTYPES[stored.get_dtype()], content, start)
            start += arrays[name].nbytes
    return arrays


def positions_in(table: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each key stands in a sorted table, or ABSENT."""
    if not len(table):
        return np.full(keys.shape, ABSENT)
    found = np.searchsorted(table, keys).clip(max=len(table) - 1)
    return np.where(table[found] == keys, found, ABSENT)
