import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from datamodules.events import Events, Queries
from datamodules.graph.datamodule import NEGATIVES_PER_WALK
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from tests.generated import ring_events
from tests.support import context_in
from zoo.vectors.config import GraphEmbeddingConfig
from zoo.vectors.skip_gram import SkipGram


def test_the_loss_is_skip_grams_pair_by_pair():
    torch.manual_seed(0)
    visits = np.array([8.0, *[1] * 9])
    module = SkipGram(GraphEmbeddingConfig(width=4, walk_length=6, window=3), visits)
    centres, contexts = torch.nn.init.normal_(module.centres), torch.nn.init.normal_(module.contexts)
    walks, negatives = torch.randint(10, (3, 6)), torch.randint(10, (3, NEGATIVES_PER_WALK))
    kept, expected = [0.5, *[1] * 9], 0
    for walk, noise in zip(walks, negatives, strict=True):
        for a, i in enumerate(walk):
            for b, j in enumerate(walk):
                if 1 <= abs(a - b) <= 3:
                    pull = kept[j] * logsigmoid(centres[i] @ contexts[j])
                    push = 5 * sum(kept[n] * logsigmoid(-centres[i] @ contexts[n]) for n in noise) / len(noise)
                    expected -= (4 - abs(a - b)) / 3 * kept[i] * (pull + push)
    torch.testing.assert_close(module(walks, negatives), expected)


@pytest.mark.parametrize("name", ["node2vec", "deepwalk"])
def test_the_nearest_items_are_the_next_ones_on_the_ring(name, tmp_path):
    fold = split_last(ring_events())
    model = context_in(tmp_path).fit(name, load_spec(name, {"width": 16}).config, fold.visible)
    assert Metric("hr", 10).of(model.top_k(fold.held_out.queries, 10).items, fold.held_out.targets) > 0.5


def test_two_processes_learn_what_one_does(tmp_path):
    config, events = GraphEmbeddingConfig(width=8, epochs=2), ring_events(n_sequences=150, n_items=97)
    alone, shared = (context_in(tmp_path / str(n), devices=n).fit("walks", config, events) for n in (1, 2))
    np.testing.assert_allclose(shared.item_vectors, alone.item_vectors, atol=1e-3)


def test_a_log_without_edges_falls_back_on_popular_items(tmp_path):
    events = Events.from_lists([[0, 0], [1], [2], [2], [2]], 3)
    model = context_in(tmp_path).fit("walks", GraphEmbeddingConfig(), events)
    assert model.top_k(Queries(events.take([1])), 2).items.tolist() == [[2, 0]]
