import numpy as np
import pytest

from datamodules.events import Events, Queries
from ranking.retrievers.config import TransitionsConfig
from tests.support import context_in


@pytest.mark.parametrize("seed", range(4))
def test_scores_equal_the_plain_formula(seed, tmp_path):
    random = np.random.default_rng(seed)
    lists = [random.integers(12, size=random.integers(1, 9)).tolist() for _ in range(40)]
    events, backward = Events.from_lists(lists, 12), seed / 4
    config = TransitionsConfig(window=3, gap_power=0.7, backward=backward, history=4, recency_power=1.5)
    counts = np.zeros((12, 12))
    for items in lists:
        for a, first in enumerate(items):
            for gap, second in enumerate(items[a + 1 : a + 4], 1):
                counts[first, second] += gap**-0.7
                counts[second, first] += backward * gap**-0.7
    counts /= np.sqrt(events.counts)[:, None]
    plain = [sum(counts[item] / age**1.5 for age, item in enumerate(items[::-1][:4], 1)) for items in lists]
    model = context_in(tmp_path).fit("transitions", config, events)
    np.testing.assert_allclose(model.score(Queries(events), np.tile(np.arange(12), (40, 1))), plain, rtol=1e-5)
