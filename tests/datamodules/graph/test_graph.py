from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from datamodules.graph.datamodule import WalkData, item_graph
from tests.generated import random_events


def edges_of(graph):
    return dict(zip(map(tuple, graph.edge_index.T.tolist()), graph.edge_weight.tolist(), strict=True))


def test_edge_weights_follow_their_formula(small_pieces):
    events, expected = random_events(0), defaultdict(float)
    for start, stop in pairwise(events.offsets):
        for (i, early), (j, late) in pairwise(zip(events.items[start:stop], events.times[start:stop], strict=True)):
            if i != j:
                expected[i, j] += min(3, np.log(1 + events.counts[i] / events.counts[j])) / (1 + (late - early) / 20)
                expected[j, i] += (
                    0.8 * min(3, np.log(1 + events.counts[j] / events.counts[i])) / (1 + (late - early) / 20)
                )
    assert edges_of(item_graph(events, True, 20)) == pytest.approx(expected)
    assert edges_of(item_graph(events, False)) == dict.fromkeys(expected, 1)


@pytest.mark.parametrize(("weighted", "p", "q"), [(True, 2, 0.5), (True, 0.25, 4), (False, 1, 1)])
def test_walks_follow_the_exact_transition_law(weighted, p, q):
    graph = item_graph(random_events(1, n_sequences=4, n_items=9, longest=6), weighted, 20)
    data, weights = WalkData(graph), edges_of(graph)

    def law(previous, node):
        bias = {
            j: 1 / p if j == previous else 1 if (j, previous) in weights else 1 / q for i, j in weights if i == node
        }
        odds = {j: weights[node, j] * (1 if previous is None else bias[j]) for j in bias}
        return {j: value / sum(odds.values()) for j, value in odds.items()}

    rounds = 4000
    walks = np.vstack([data.walker.walk(data.nodes, 3, p, q, seed) for seed in range(rounds)])
    seen = Counter(map(tuple, walks.tolist()))
    expected = {
        (a, b, c): rounds * first * second
        for a in data.nodes
        for b, first in law(None, a).items()
        for c, second in law(a, b).items()
    }
    assert set(seen) <= set(expected)
    assert chisquare([seen[path] for path in expected], list(expected.values())).pvalue > 1e-3


def test_ranks_share_out_the_same_batches_and_epochs_differ():
    data = WalkData(item_graph(random_events(2, n_sequences=200, n_items=150), True), length=5)
    whole, even, odd = (list(data.batches(3, *place)) for place in [(0, 1), (0, 2), (1, 2)])
    assert len(whole) == len(even) == len(odd) == len(data.train_dataloader())
    for batch, first, second in zip(whole, even, odd, strict=True):
        assert all(torch.equal(batch[at][::2], first[at]) and torch.equal(batch[at][1::2], second[at]) for at in (0, 1))
    assert sorted(torch.cat([walks[:, 0] for walks, _ in whole]).tolist()) == data.nodes.tolist()
    assert not torch.equal(whole[0][0], next(data.batches(4))[0])
