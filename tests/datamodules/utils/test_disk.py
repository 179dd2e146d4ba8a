import numpy as np
import pytest

from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, select, spans

pytestmark = pytest.mark.usefixtures("small_pieces")


def is_mapped(array):
    return isinstance(array.base, np.memmap)


@pytest.mark.parametrize("shape", [(0,), (3,), (5000,), (700, 3)])
def test_arrays_in_pieces_are_the_plain_ones(shape):
    random = np.random.default_rng(0)
    values = random.random(shape)
    rows = random.permutation(len(values))
    whole = disk.joined([*np.array_split(values, 7), values[:0]])
    np.testing.assert_array_equal(whole, values)
    np.testing.assert_array_equal(disk.taken(whole, rows), values[rows])
    np.testing.assert_array_equal(disk.rows_where(rows % 3 == 0), np.flatnonzero(rows % 3 == 0))
    blank = disk.zeros(len(values), float, shape[1:])
    np.testing.assert_array_equal(blank, np.zeros(shape))
    assert is_mapped(whole) == is_mapped(blank) == (values.nbytes > disk.MOST_IN_MEMORY)


@pytest.mark.parametrize("size", [1, 50, 5000])
def test_arithmetic_in_pieces_is_the_plain_one(size):
    values = np.random.default_rng(0).integers(0, 9, size)
    before = values.copy()
    ordered = np.sort(values)
    assert disk.nth_lowest(values, size // 3) == ordered[size // 3]
    assert disk.median(values) == np.median(values)
    for found, expected in [
        (disk.ordered(values), ordered),
        (disk.places_in(ordered, values, "right"), np.searchsorted(ordered, values, "right")),
        (disk.piecewise(np.add, values, ordered), values + ordered),
        (disk.full(size, -1, np.int32, (2,)), np.full((size, 2), -1)),
        (select(values, values > 3), values[values > 3]),
        (offsets_of(values), [0, *np.cumsum(values)]),
        (spans(ordered, values), [start + step for start, n in zip(ordered, values, strict=True) for step in range(n)]),
        (values, before),
    ]:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("lengths", [[], [0, 0], [1000, 0, 1, 0], [3] * 500])
def test_every_sequence_is_in_one_piece(lengths):
    pieces = list(disk.whole_sequences(offsets_of(np.array(lengths, int))))
    assert [index for piece in pieces for index in range(piece.start, piece.stop)] == list(range(len(lengths)))
    assert all(sum(lengths[piece][:-1]) < disk.PIECE for piece in pieces)
