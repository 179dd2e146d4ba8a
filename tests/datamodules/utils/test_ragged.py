"""What `Ragged` does in pieces, against the same on Python lists."""

import numpy as np
import pandas as pd
import pytest

from datamodules.utils.ragged import Ragged
from tests.datamodules.plain import as_lists

pytestmark = pytest.mark.usefixtures("small_pieces")

RANDOM = np.random.default_rng(0)
LISTS = [RANDOM.integers(20, size=size).tolist() for size in [1, 300, *RANDOM.integers(1, 6, size=200)]]


@pytest.fixture
def rows():
    return Ragged.of(np.concatenate(LISTS), np.array([len(own) for own in LISTS]))


def test_numbers(rows):
    assert as_lists(rows) == LISTS and len(rows) == len(LISTS)
    assert rows.owners.tolist() == [row for row, own in enumerate(LISTS) for _ in own]
    assert rows.firsts.tolist() == [own[0] for own in LISTS]
    assert rows.padded(-1).tolist() == [own + [-1] * (300 - len(own)) for own in LISTS]


def test_cuts(rows):
    chosen = np.random.default_rng(1).integers(len(LISTS), size=150)
    assert as_lists(rows.take(chosen)) == [LISTS[row] for row in chosen]
    assert as_lists(rows.take(rows.sizes == 2)) == [own for own in LISTS if len(own) == 2]
    assert as_lists(Ragged.join(map(rows.take, [slice(0), slice(70), slice(70, None)]))) == LISTS
    high = [[value for value in own if value > 14] for own in LISTS]
    assert as_lists(rows.where(rows.values > 14)) == [own for own in high if own]


def test_no_rows(rows):
    for empty in (rows.take(np.arange(0)), rows.where(rows.values < 0), Ragged.singles(np.arange(0))):
        assert as_lists(empty) == [] and empty.padded(0).shape == (0, 1)
        assert len(empty.owners) == len(empty.firsts) == len(empty.as_column()) == 0
    assert as_lists(Ragged.from_column(pd.Series(rows.as_column())[:0])) == []


def test_a_column_survives_parquet(rows, tmp_path):
    singles = Ragged.singles(rows.firsts)
    pd.DataFrame({"sets": rows.as_column(), "singles": singles.as_column()}).to_parquet(tmp_path / "table")
    table = pd.read_parquet(tmp_path / "table")
    assert as_lists(Ragged.from_column(table["sets"])) == LISTS
    assert table["singles"].dtype == np.int64 and as_lists(Ragged.from_column(table["singles"])) == as_lists(singles)
