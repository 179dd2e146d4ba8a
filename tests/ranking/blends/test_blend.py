import numpy as np
import pytest

import nextstop
from datamodules.utils.ragged import Ragged
from datamodules.vocabulary import NO_ITEM
from ranking.blends.config import BlendConfig
from ranking.blends.weights import calibrated, calibration_of, learn_mix, learn_weights, look_up, weighted_sum
from ranking.retrievers.config import PopularityConfig
from tests.support import baskets, clicks, command
from zoo.topk import Ranking

FRAME = clicks()


def test_the_weighted_sum_equals_a_dense_one():
    random, dense, lists = np.random.default_rng(0), np.zeros((9, 31)), []
    for weight in (0.2, 0.8):
        items, scores = random.permuted(np.tile(np.arange(-1, 30), (9, 1)), axis=1)[:, :12], random.random((9, 12))
        lists.append(Ranking(items.astype(np.int32), np.where(items == NO_ITEM, -np.inf, scores).astype(np.float32)))
        dense[np.arange(9)[:, None], items] += weight * scores
    found = look_up(weighted_sum(lists, [0.2, 0.8]), np.tile(np.arange(30), (9, 1)))
    np.testing.assert_allclose(found, dense[:, :30], rtol=1e-5)


def test_weights_and_calibration_recover_the_truth():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.full(8, 0.3), (2, 8000))
    truth = 0.75 * probabilities[0] + 0.25 * probabilities[1]
    targets, items = random.multinomial(1, truth).argmax(axis=1), np.tile(np.arange(8, dtype=np.int32), (8000, 1))
    weights = learn_weights(probabilities[:, np.arange(8000), targets].T, evenness=0)
    assert weights == pytest.approx([0.75, 0.25], abs=0.03)
    bent = Ranking(items, (40 * truth**2 - 3).astype(np.float32))
    assert np.abs(calibrated(bent, calibration_of(bent, Ragged.singles(targets))).scores - truth).mean() < 0.02


@pytest.mark.parametrize("to_calibrate", [[], ["poor"]])
def test_with_sets_a_calibrated_model_gets_no_more_than_its_share(to_calibrate):
    random = np.random.default_rng(0)
    good, poor = random.dirichlet(np.full(150, 1.0), (2, 2000)).astype(np.float32)
    arrivals = random.exponential(size=good.shape) / (0.8 * good + 0.2 * poor)
    sizes = random.integers(1, 8, len(good))
    targets = Ragged.of(np.argsort(arrivals)[np.arange(150) < sizes[:, None]], sizes)
    items = np.tile(np.arange(150, dtype=np.int32), (len(good), 1))
    lists = {"good": Ranking(items, good), "poor": Ranking(items, poor)}
    config = BlendConfig(members=dict.fromkeys(lists, PopularityConfig()), evenness=0)
    weights, _ = learn_mix(lists, targets, np.arange(1, 2000, 2), to_calibrate, config)
    assert weights["good"] == pytest.approx(0.8, abs=0.07)


def test_finished_runs_on_baskets_blend(tmp_path):
    good, poor = (
        nextstop.fit(name, baskets(), out=tmp_path / name, quiet=True) for name in ("buy_again", "popularity")
    )
    both = nextstop.blend([good.path, poor.path], tmp_path / "both")
    assert both.metrics["facts"]["weights"]["buy_again"] > 0.6
    assert both.metrics["ndcg@10"] > 0.9 * good.metrics["ndcg@10"]


def test_a_blend_of_a_bag_shows_each_model_alone_bagged_and_blended(tmp_path):
    (tmp_path / "spec.yaml").write_text(
        "kind: blend\nmembers:\n  counts: {extends: transitions}\n"
        "  mlp: {kind: bag, size: 2, member: {extends: mlp_smf, hidden: 32, train: {max_epochs: 4}}}\n"
    )
    run = nextstop.fit(tmp_path / "spec.yaml", FRAME, split="folds", folds=2, quiet=True)
    assert list(run.metrics["leaderboard"])[:4] == ["spec", "counts", "mlp", "mlp/alone"]
    assert run.metrics["correlations"][0][:2] == ["counts", "mlp"] and len(run.held_out()[0]) == 300
    first, second = run.model.parts["fold-1"].parts["mlp"].parts.values()
    assert not np.allclose(first.item_vectors, second.item_vectors)


def test_finished_runs_blend_and_others_are_refused(tmp_path):
    def fit(name, model, frame=FRAME, seed=0):
        return nextstop.fit(model, frame, out=tmp_path / name, split="folds", seed=seed, quiet=True).path

    good, poor = fit("good", "transitions"), fit("poor", "popularity")
    assert "Blend weights" in command("blend", "--runs", good, poor, "--out", tmp_path / "both").stdout
    both = nextstop.load(tmp_path / "both")
    assert both.metrics["facts"]["weights"]["good"] > 0.6
    assert both.metrics["ndcg@10"] > 0.95 * nextstop.load(good).metrics["ndcg@10"]
    assert both.recommend(["i4"], k=1)["item_id"].tolist() == ["i5"]
    assert nextstop.fit(both.path / "config.yaml", FRAME, quiet=True).metrics["ndcg@10"] > 0.5
    fixed = nextstop.blend([good, poor], tmp_path / "fixed", weights=[0, 1])
    assert fixed.metrics["hr@10"] == pytest.approx(nextstop.load(poor).metrics["hr@10"], abs=0.03)
    for other, cause in ((fit("a", "popularity", seed=1), "folds"), (fit("b", "popularity", clicks(seed=1)), "data")):
        with pytest.raises(nextstop.UsageError, match=f"different {cause}"):
            nextstop.blend([good, other], tmp_path / "refused")
