import lightgbm
import numpy as np
import pytest
import torch

from ranking.boosters.ensemble import blend
from ranking.boosters.libraries import BoosterData, LightGBM
from ranking.boosters.screening import mean_variance_index
from ranking.ranker.config import Adjustment, BoosterConfig, Sampling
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
    columns, probabilities = draw(items, items == 7, sampling, np.random.default_rng(0))
    assert (columns[:, 0] == 7).all() and (np.diff(np.sort(columns)) > 0).all() and columns.shape[1] == 11
    stood_for = np.bincount(columns[:, 1:].ravel(), 1 / probabilities[:, 1:].ravel(), 60) / len(items)
    np.testing.assert_allclose(stood_for, (items[0] >= 0) & (items[0] != 7), atol=0.08)


@pytest.mark.parametrize("targets", [[7], [0, 3, 20, 49]])
def test_a_query_with_more_targets_draws_more_negatives_and_they_stand_for_all(targets):
    """Beside queries with other numbers of targets, which make the rows wider."""
    items = np.tile(np.append(np.arange(50), [-1] * 10), (20_000, 1))
    is_target = np.isin(items, targets)
    is_target[0, :9] = True
    columns, probabilities = draw(items, is_target, Sampling(samples=2, negatives=5), np.random.default_rng(0))
    first, rest = np.s_[1:, : len(targets)], np.s_[1:, len(targets) :]
    assert (np.sort(columns[first]) == targets).all() and set(columns[1:, 0]) == set(targets)
    is_drawn = probabilities[rest] > 0
    assert (probabilities[first] > 0).all() and (is_drawn.sum(axis=1) == 10 * len(targets) ** 0.5).all()
    stood_for = np.bincount(columns[rest][is_drawn], 1 / probabilities[rest][is_drawn], 60) / len(items)
    np.testing.assert_allclose(stood_for, (items[1] >= 0) & ~is_target[1], atol=0.08)


def test_lightgbms_softmax_has_the_derivatives_of_cross_entropy_over_several_targets(monkeypatch):
    random, bounds = np.random.default_rng(0), np.array([0, 4, 9])
    labels, weights = np.array([1, 0, 0, 0, 1, 1, 1, 0, 0], np.float32), np.repeat([2.0, 0.5], [4, 5])
    monkeypatch.setattr(lightgbm, "train", lambda options, *_, **__: options["objective"])
    data = BoosterData(random.random((9, 2)), labels, bounds, weights, np.zeros(9))
    objective = LightGBM.train(BoosterConfig(library="lightgbm", objective="softmax"), data, 0, None).model

    def loss(scores):
        return -torch.cat([own.log_softmax(0) for own in scores.split([4, 5])]) @ torch.tensor(labels * weights)

    scores = torch.tensor(random.normal(size=9))
    gradients, hessians = objective(scores.numpy(), None)
    np.testing.assert_allclose(gradients, torch.autograd.functional.jacobian(loss, scores))
    np.testing.assert_allclose(hessians, torch.autograd.functional.hessian(loss, scores).diagonal())


def test_a_short_list_is_drawn_whole():
    columns, probabilities = draw(
        np.array([[5, 6, -1]]), np.array([[0, 1, 0]], bool), Sampling(), np.random.default_rng(0)
    )
    assert columns.tolist() == [[1, 0, 2]] and probabilities.tolist() == [[1, 1, 0]]


def test_the_blend_is_harmonic_plus_geometric():
    cat, light = np.array([0.2, 0.9]), np.array([0.5, 0.1])
    np.testing.assert_allclose(2 * blend([cat, light], [0.6, 0.4]), 10 / (6 / cat + 4 / light) + cat**0.6 * light**0.4)


def test_the_popularity_factor_and_its_floor():
    degrees = np.array([0, 1, 2, 3, 4, 100])
    factors = Rarity(degrees, degrees <= 2).factors(Adjustment(floor=0.61, rare_boost=2))
    np.testing.assert_allclose(factors, [2 * 0.910, 2 * 0.910, 2 * 0.721, 0.621, 0.61, 0.61], atol=1e-3)
    assert (Rarity(degrees, degrees <= 2).factors(Adjustment()) == 1).all()
