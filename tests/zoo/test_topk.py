import numpy as np
import pytest

from datamodules.events import Events
from datamodules.vocabulary import NO_ITEM
from zoo.topk import Catalogue


@pytest.mark.parametrize("seed", range(20))
def test_selection_equals_a_plain_sort(seed):
    random = np.random.default_rng(seed)
    n_items, k, repeats = random.integers(1, 900), random.integers(1, 10 * seed + 2), seed % 2 == 0
    catalogue = Catalogue(random.integers(4, size=n_items), random.random(n_items) < 0.8, repeats)
    histories = [random.integers(n_items, size=random.integers(9)) for _ in range(6)]
    scores = random.integers(-2, 3, size=(6, n_items)).astype(np.float32)  # many ties
    scores[0] = random.normal(size=n_items) * 10.0 ** random.integers(-30, 30, n_items)
    scores[1] = random.choice([-np.inf, np.nan, -0.0, 0.0, np.inf], n_items)
    scores[2].sort()  # every column is a contender
    items = random.permuted(np.tile(np.arange(n_items), (6, 1)), axis=1)
    best = catalogue.best(Events.from_lists(histories, n_items), items, scores, k)
    for row, seen in enumerate(histories):
        pairs = [(s, i) for s, i in zip(scores[row], items[row], strict=True) if s > -np.inf]
        fit = [(-s, -catalogue.counts[i], i) for s, i in pairs if catalogue.offered[i] and (repeats or i not in seen)]
        assert best.items[row].tolist() == ([item for *_, item in sorted(fit)] + [NO_ITEM] * k)[:k]
        assert best.scores[row].tolist() == ([-s for s, *_ in sorted(fit)] + [-np.inf] * k)[:k]


def test_short_lists_are_filled_with_popular_unseen_items():
    catalogue = Catalogue(np.array([1, 9, 8, 7, 0]), np.array([True, True, True, True, False]), False)
    history = Events.from_lists([[2]], 5)
    ranking = catalogue.best(history, np.array([3]), np.array([[0.5]]), 4)
    catalogue.fill(history, ranking, 0)
    assert ranking.items.tolist() == [[3, 1, 0, NO_ITEM]]
