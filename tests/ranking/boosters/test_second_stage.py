import numpy as np
import pytest

from ranking.boosters.ensemble import blend
from ranking.boosters.screening import mean_variance_index
from ranking.ranker.config import Adjustment, Sampling
from ranking.ranker.rare_boost import Rarity
from ranking.ranker.row_sampling import draw


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_variance_index_equals_its_definition(seed):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=200)
    values = (random.integers(9, size=200) + labels).astype(float)
    below = values[None, :] <= values[:, None]
    expected = sum(
        (labels == label).mean() * ((below[:, labels == label].mean(axis=1) - below.mean(axis=1)) ** 2).mean()
        for label in range(3)
    )
    assert mean_variance_index(values, labels) == pytest.approx(expected)
    assert mean_variance_index(np.where(values == values.max(), np.nan, values), labels) == pytest.approx(expected)


def test_the_mean_variance_index_of_worked_cases():
    assert mean_variance_index(np.array([1, 2, 3, 4]), np.array([0, 0, 1, 1])) == pytest.approx(3 / 8 / 4)
    assert mean_variance_index(np.array([1, 1, 2, 2, 3, 3]), np.repeat([0, 1], 3)) == pytest.approx(4 / 9 / 6)


@pytest.mark.parametrize("hardness", [0, 1])
def test_drawn_negatives_over_their_chances_stand_for_all_of_them(hardness):
    items = np.tile(np.append(np.arange(50), [-1] * 10), (20_000, 1))
    sampling = Sampling(samples=2, negatives=5, hardness=hardness)
    columns, probabilities = draw(items, np.full(len(items), 7), sampling, np.random.default_rng(0))
    assert (columns[:, 0] == 7).all() and (np.diff(np.sort(columns)) > 0).all() and columns.shape[1] == 11
    stood_for = np.bincount(columns[:, 1:].ravel(), 1 / probabilities[:, 1:].ravel(), 60) / len(items)
    np.testing.assert_allclose(stood_for, (items[0] >= 0) & (items[0] != 7), atol=0.08)


def test_a_short_list_is_drawn_whole():
    columns, probabilities = draw(np.array([[5, 6, -1]]), np.array([1]), Sampling(), np.random.default_rng(0))
    assert columns.tolist() == [[1, 0, 2]] and probabilities.tolist() == [[1, 1, 0]]


def test_the_blend_is_harmonic_plus_geometric():
    cat, light = np.array([0.2, 0.9]), np.array([0.5, 0.1])
    np.testing.assert_allclose(2 * blend([cat, light], [0.6, 0.4]), 10 / (6 / cat + 4 / light) + cat**0.6 * light**0.4)


def test_the_popularity_factor_and_its_floor():
    degrees = np.array([0, 1, 2, 3, 4, 100])
    factors = Rarity(degrees, degrees <= 2).factors(Adjustment(floor=0.61, rare_boost=2))
    np.testing.assert_allclose(factors, [2 * 0.910, 2 * 0.910, 2 * 0.721, 0.621, 0.61, 0.61], atol=1e-3)
    assert (Rarity(degrees, degrees <= 2).factors(Adjustment()) == 1).all()
