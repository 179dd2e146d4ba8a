import numpy as np
import pytest
import torch
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score, top_k_accuracy_score
from torch_geometric import metrics as link_metrics

from datamodules.errors import UsageError
from datamodules.utils.ragged import Ragged
from datamodules.validation.metrics import GAINS, Metric, hits_among, interval, ranks_of, summarise
from tests.datamodules.plain import as_lists

PEERS = {
    "hr": link_metrics.LinkPredHitRatio,
    "ndcg": link_metrics.LinkPredNDCG,
    "mrr": link_metrics.LinkPredMRR,
    "recall": link_metrics.LinkPredRecall,
    "precision": link_metrics.LinkPredPrecision,
    "map": link_metrics.LinkPredMAP,
}


def random_sets(n_queries=200):
    """Lists of 20 out of 60 items, and from 1 to 29 targets for each."""
    random = np.random.default_rng(0)
    items = np.argsort(random.random((n_queries, 60)))[:, :20]
    sizes = random.integers(1, 30, n_queries)
    return items, Ragged.of(np.concatenate([random.permutation(60)[:size] for size in sizes]), sizes)


def by_torch_geometric(name, k, items, targets):
    peer = PEERS[name](k)
    peer.update(torch.tensor(items[:, :k]), torch.tensor(np.stack([targets.owners, targets.values])))
    return pytest.approx(float(peer.compute()), rel=1e-5)


def test_a_case_worked_out_on_paper():
    items = np.array([[5, 1, 2, 3], [1, 2, 5, 3], [1, 2, 3, 4], [1, 2, -1, -1]])
    scores = summarise(
        items, Ragged.singles(np.array([5, 5, 9, -1])), Metric("hr", 2), np.array([9, 2, 2, 0]), n_items=10
    )
    assert (scores["hr@2"], scores["hr@4"], scores["ndcg@4"]) == (1 / 4, 2 / 4, (1 + 1 / 2) / 4)
    assert scores["mrr@4"] == pytest.approx((1 + 1 / 3) / 4)
    assert scores["rare_hr@4"] == pytest.approx(1 / 3)  # both targets that tie with the median count as rare
    assert (scores["coverage@2"], scores["coverage@4"]) == (0.3, 0.5)


def test_against_scikit_learn():
    random = np.random.default_rng(0)
    scores, targets = random.random((200, 30)), random.integers(30, size=200)
    items, relevance = np.argsort(-scores), np.eye(30)[targets]
    answers = Ragged.singles(targets)
    assert Metric("ndcg", 10).of(items, answers) == pytest.approx(ndcg_score(relevance, scores, k=10))
    assert Metric("hr", 4).of(items, answers) == pytest.approx(top_k_accuracy_score(targets, scores, k=4))
    assert Metric("mrr", 30).of(items, answers) == pytest.approx(
        label_ranking_average_precision_score(relevance, scores)
    )


@pytest.mark.parametrize("name", GAINS)
@pytest.mark.parametrize("k", [1, 4, 10, 20])
def test_sets_against_torch_geometric(name, k, small_pieces):
    items, targets = random_sets()
    metric = Metric(name, k)
    counts = targets.values % 7
    scores = summarise(items, targets, metric, counts)
    assert metric.of(items, targets) == by_torch_geometric(name, k, items, targets)
    assert scores[str(metric)] == by_torch_geometric(name, k, items, targets)
    is_rare = counts <= np.median(counts)
    assert scores[f"rare_{metric}"] == by_torch_geometric(
        name, k, items[np.unique(targets.owners[is_rare])], targets.where(is_rare)
    )


def test_ranks_and_hits(small_pieces):
    items, targets = random_sets()
    pairs = list(zip(items.tolist(), as_lists(targets), strict=True))
    ranks = [[row.index(item) + 1 if item in row else np.inf for item in own] for row, own in pairs]
    assert as_lists(ranks_of(items, targets)) == ranks
    assert hits_among(items, targets).tolist() == [[item in own for item in row] for row, own in pairs]


@pytest.mark.parametrize("name", GAINS)
def test_no_hits_and_no_queries(name):
    items, targets = random_sets()
    assert Metric(name, 5).gains(ranks_of(items + 60, targets)).tolist() == [0] * len(items)
    assert Metric(name, 5).gains(ranks_of(items[:0], targets.take(slice(0)))).tolist() == []


@pytest.mark.parametrize("name", ["ndcg", "recall", "precision", "map"])
def test_a_target_is_worth_what_it_adds_at_the_top(name):
    metric, sizes = Metric(name, 5), np.arange(1, 9)
    gains = metric.gains(Ragged.of(np.concatenate([[1] + [np.inf] * (size - 1) for size in sizes]), sizes))
    assert metric.target_weights(sizes) == pytest.approx(gains / gains[0])


def test_the_interval_of_many_distinct_gains_is_the_normal_one():
    gains = np.random.default_rng(0).random(10_000)
    margin = 1.96 * gains.std() / 100
    assert interval(gains) == pytest.approx((gains.mean() - margin, gains.mean() + margin), abs=1e-3)


def test_the_interval_is_the_normal_one_for_many_queries():
    gains = (np.arange(10_000) < 2000).astype(float)
    assert interval(gains) == pytest.approx((0.2 - 1.96 * 0.004, 0.2 + 1.96 * 0.004), abs=1e-3)


def test_names():
    assert Metric.parse("Accuracy@4") == Metric("hr", 4)
    for text in ("auc", "ndcg@0", "ndcg@201"):
        with pytest.raises(UsageError, match="Unknown metric"):
            Metric.parse(text)
