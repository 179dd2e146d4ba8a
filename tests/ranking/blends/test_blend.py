import numpy as np
import pytest

import nextstop
from datamodules.vocabulary import NO_ITEM
from ranking.blends.weights import calibrated, calibration_of, learn_weights, look_up, weighted_sum
from tests.support import clicks, command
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
    weights = learn_weights([Ranking(items, part.astype(np.float32)) for part in probabilities], targets, evenness=0)
    assert weights == pytest.approx([0.75, 0.25], abs=0.03)
    bent = Ranking(items, (40 * truth**2 - 3).astype(np.float32))
    assert np.abs(calibrated(bent, calibration_of(bent, targets)).scores - truth).mean() < 0.02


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
