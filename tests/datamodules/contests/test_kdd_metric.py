import numpy as np
import pytest

from datamodules.contests.kdd.clicks import read_kdd
from datamodules.contests.kdd.metric import fold_scores, official_scores
from datamodules.contests.kdd.phases import split_clicks
from datamodules.utils.ragged import Ragged
from datamodules.validation.time_split import split_by_time
from tests.generated import write_kdd_folder


def test_a_worked_case():
    # Phase 7's median degree is the upper middle one, 5, and both targets of that degree are rare.
    ranks, phases = np.array([1, 3, 51, 7, 1, 3]), np.array([7, 7, 7, 7, 8, 2])
    scores = official_scores(
        np.tile(np.arange(1, 61), (6, 1)), Ragged.singles(ranks), phases, np.array([9, 5, 5, 1, 4, 4])
    )
    assert scores["kdd_phase7_ndcg@50_full"] == pytest.approx((1 + 1 / 2 + 1 / 3) / 4)
    assert scores["kdd_phase7_ndcg@50_half"] == pytest.approx((1 / 2 + 1 / 3) / 3)
    assert scores["kdd_hr@50_half"] == pytest.approx(2 / 3 + 1)
    assert scores["kdd_all_ndcg@50_full"] == pytest.approx(scores["kdd_ndcg@50_full"] + 1 / 2)


def test_degrees_count_every_line_up_to_the_phase_but_no_target(tmp_path):
    lines, _ = write_kdd_folder(tmp_path, n_users=110, vectors=False)
    log = read_kdd(tmp_path)
    fold = split_clicks(log.events)
    targets, phases = fold.held_out.targets, fold.held_out.queries.coming["phase"]
    users = log.sequence_ids[np.searchsorted(log.events.keys, fold.held_out.queries.history.keys)].astype(int)
    ids = log.vocabulary.ids[targets.values].astype(int)
    lines = lines[lines["item"] != lines["user"].map(dict(zip(users, ids, strict=True)))]
    degrees = [((lines["item"] == item) & (lines["phase"] <= at)).sum() for item, at in zip(ids, phases, strict=True)]
    items = np.random.default_rng(0).permuted(np.tile(np.arange(300), (len(ids), 1)), axis=1)[:, :50]
    assert fold_scores(items, fold) == official_scores(items, targets, phases, np.array(degrees))
    assert fold_scores(items, split_by_time(log.events)) == {}
