from collections import defaultdict
from dataclasses import replace
from itertools import pairwise, permutations
from types import SimpleNamespace

import numpy as np
import pytest

from datamodules.events import Events, Queries
from ranking.retrievers.config import ItemCFConfig
from ranking.retrievers.item_cf import ItemCF
from ranking.retrievers.item_cf_kernels import similar_items
from ranking.retrievers.neighbour_table import Neighbours, keep_strongest, row_of
from ranking.retrievers.second_order import MEASURES, Links
from tests.generated import random_events
from zoo.budget import Budget
from zoo.vectors.model import unit_rows

SCALE = 50


def dense(table):
    matrix = np.zeros((len(table.sizes),) * 2)
    for item in range(len(matrix)):
        others, weights = row_of(table, item)
        matrix[item, others] = weights
    return matrix


def plain_similarity(events, window=200, scale=SCALE):
    matrix, holders = np.zeros((events.n_items,) * 2), defaultdict(set)
    for owner, item in zip(events.owners, events.items, strict=True):
        holders[item].add(owner)
    for start, stop in pairwise(events.offsets):
        for a, b in permutations(range(start, stop), 2):
            i, j = events.items[a], events.items[b]
            if i != j and abs(a - b) <= window:
                weight = (1 if b > a else 0.8) * max(0.5, 0.9 ** (abs(a - b) - 1))
                weight *= max(0.5, 1 / (1 + abs(events.times[a] - events.times[b]) / scale))
                weight /= np.log(1 + len(holders[i])) * np.log(1 + stop - start)
                matrix[i, j] += weight * (events.counts[i] * events.counts[j]) ** -0.2
    return matrix


def random_vectors(seed, n_items, width):
    random = np.random.default_rng(seed)
    return unit_rows(random.normal(size=(n_items, width)) * (random.random((n_items, 1)) > 0.2))


@pytest.mark.parametrize(("seed", "window", "scale"), [(0, 200, SCALE), (1, 3, SCALE), (2, 200, np.inf)])
def test_similarity_equals_its_formula(seed, window, scale):
    events = random_events(seed)
    table = similar_items(events, ItemCFConfig(window=window), scale)
    np.testing.assert_allclose(dense(table), plain_similarity(events, window, scale), rtol=1e-5)


def test_the_product_is_taken_before_the_cut_and_a_missing_vector_counts_half():
    events = random_events(3)
    walks, text = random_vectors(0, 25, 8), random_vectors(1, 25, 3)
    expected = plain_similarity(events) * ((1 + walks @ walks.T) / 2) ** 2 * (1 + text @ text.T) / 2
    expected[expected < np.sort(expected)[:, [-5]]] = 0
    table = similar_items(events, ItemCFConfig(neighbours=5), SCALE, [(walks, 2), (text, 1)])
    np.testing.assert_allclose(dense(table), expected, rtol=1e-4)


@pytest.mark.parametrize("room", [0, 1, 7, 29, 30, 50])
def test_the_strongest_are_those_of_a_stable_sort(room):
    weights = np.random.default_rng(room).integers(9, size=30).astype(np.float32) / 7
    table = Neighbours.with_room(np.array([room]))
    keep_strongest(np.arange(30, dtype=np.int32), weights, table, 0)
    assert row_of(table, 0)[0].tolist() == sorted(np.argsort(-weights, kind="stable")[: min(room, (weights > 0).sum())])


def test_retrieval_equals_its_formula_and_drops_the_history():
    events = random_events(4, n_items=80)
    events = replace(events, content={"text": random_vectors(2, 80, 4)})
    content = {"text": 1, "image": 1}
    model = ItemCF(ItemCFConfig(time_scale=SCALE / 1e9, rarity_floor=0.2, novelty_floor=0.5, content=content))
    model.fit(events, SimpleNamespace(repeats=False, budget=Budget()))
    similarity = plain_similarity(events) * (1 + events.content["text"] @ events.content["text"].T) / 2
    debuts = np.array([events.times[events.items == item].min(initial=10**6) for item in range(80)])
    scores, best = model.score(Queries(events), np.tile(np.arange(80), (40, 1))), model.top_k(Queries(events), 5)
    for query, (start, stop) in enumerate(pairwise(events.offsets)):
        items, times = events.items[start:stop][::-1], events.times[start:stop][::-1]
        beta, theta = (
            np.maximum(0.5, 0.9 ** np.arange(len(items))),
            np.maximum(0.5, 1 / (1 + (times[0] - times) / SCALE)),
        )
        alpha, gamma = (
            np.maximum(0.2, 1 / (1 + events.counts)),
            np.maximum(0.5, 1 / (1 + abs(times[0] - debuts) / SCALE)),
        )
        expected = (beta * theta**2) @ similarity[items] * (alpha / 0.2) ** 2 * gamma
        np.testing.assert_allclose(scores[query], expected, rtol=1e-4)
        expected[items] = 0
        np.testing.assert_allclose(best.scores[query], np.sort(expected)[::-1][:5], rtol=1e-4)


def test_second_order_measures_equal_their_formulas():
    events = random_events(5)
    links = Links.of(similar_items(events, ItemCFConfig(), SCALE), limit=6)
    weights = dense(links.table)
    strengths = weights.sum(axis=1).clip(min=weights[weights > 0].min())
    expected = defaultdict(lambda: np.zeros((25, 25)))
    for i, z, j in permutations(range(25), 3):
        path, own, far = weights[i, z] * weights[z, j] * (weights[z, i] > 0), strengths[i], strengths[j]
        divisors = 1, strengths[z], np.log(1 + strengths[z]), min(own, far), max(own, far), own * far
        for name, divisor in zip(MEASURES, divisors, strict=True):
            expected[name][i, j] += path / divisor
    history, candidates = Events.from_lists([[3, 7], [11]], 25), np.tile(np.arange(25, dtype=np.int32), (2, 1))
    for name, values in links.measures(history, np.array([0.7, 1, 1]), candidates).items():
        assert values.any()
        np.testing.assert_allclose(values, [0.7 * expected[name][3] + expected[name][7], expected[name][11]], rtol=1e-4)


def test_the_time_scale_follows_the_logs_own_unit():
    events = random_events(6)
    assert replace(events, times=events.times * 1000).time_scale(None, 10) == 1000 * events.time_scale(None, 10)
    assert random_events(6, timed=False).time_scale(5, 10) == np.inf
