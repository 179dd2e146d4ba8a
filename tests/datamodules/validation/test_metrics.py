import numpy as np
import pytest
from sklearn.metrics import label_ranking_average_precision_score, ndcg_score, top_k_accuracy_score

from datamodules.errors import UsageError
from datamodules.validation.metrics import Metric, interval, summarise


def test_a_case_worked_out_on_paper():
    items = np.array([[5, 1, 2, 3], [1, 2, 5, 3], [1, 2, 3, 4], [1, 2, -1, -1]])
    scores = summarise(items, np.array([5, 5, 9, -1]), Metric("hr", 2), np.array([9, 2, 2, 0]), n_items=10)
    assert (scores["hr@2"], scores["hr@4"], scores["ndcg@4"]) == (1 / 4, 2 / 4, (1 + 1 / 2) / 4)
    assert scores["mrr@4"] == pytest.approx((1 + 1 / 3) / 4)
    assert scores["rare_hr@4"] == pytest.approx(1 / 3)  # both targets that tie with the median count as rare
    assert (scores["coverage@2"], scores["coverage@4"]) == (0.3, 0.5)


def test_against_scikit_learn():
    random = np.random.default_rng(0)
    scores, targets = random.random((200, 30)), random.integers(30, size=200)
    items, relevance = np.argsort(-scores), np.eye(30)[targets]
    assert Metric("ndcg", 10).of(items, targets) == pytest.approx(ndcg_score(relevance, scores, k=10))
    assert Metric("hr", 4).of(items, targets) == pytest.approx(top_k_accuracy_score(targets, scores, k=4))
    assert Metric("mrr", 30).of(items, targets) == pytest.approx(
        label_ranking_average_precision_score(relevance, scores)
    )


def test_the_interval_is_the_normal_one_for_many_queries():
    gains = (np.arange(10_000) < 2000).astype(float)
    assert interval(gains) == pytest.approx((0.2 - 1.96 * 0.004, 0.2 + 1.96 * 0.004), abs=1e-3)


def test_names():
    assert Metric.parse("Accuracy@4") == Metric("hr", 4)
    for text in ("auc", "ndcg@0", "ndcg@201"):
        with pytest.raises(UsageError, match="Unknown metric"):
            Metric.parse(text)
