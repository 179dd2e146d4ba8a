import statistics
import time
from dataclasses import replace

import numpy as np
import pytest

import nextstop
from datamodules.contests.kdd.clicks import read_kdd
from datamodules.contests.kdd.phases import split_clicks
from datamodules.errors import UsageError
from datamodules.events import Events, Queries
from datamodules.reading import read_log
from datamodules.validation.metrics import Metric, hits_among
from datamodules.validation.splits import split_last
from datamodules.validation.time_split import split_by_time
from nextstop.specs import load_spec, register_kinds, with_overrides
from ranking.blends.models import mean_of
from ranking.blends.weights import calibrated
from ranking.features.registry import FEATURES, feature
from ranking.ranker.config import RankerConfig
from ranking.ranker.row_sampling import RowSampler
from ranking.ranker.training import fit_inner_stage
from tests.generated import ring_events, write_kdd_folder
from tests.support import PURCHASES, baskets, context_in, shrunk
from zoo.budget import Budget
from zoo.store import Store

register_kinds()
FOLD = split_last(ring_events())
BASKETS = split_last(read_log(baskets(), PURCHASES).events)
PLAIN = RankerConfig(
    sources={"cf": {"model": {"kind": "item_cf", "backward": 1.0}, "candidates": 30}},
    features={"sources": True, "co_occurrence": True, "timing": True},
    boosters={"trees": {"library": "lightgbm", "trees": 20, "learning_rate": 0.2}},
    shortlist=10,
)


def fit(folder, overrides=(), events=FOLD.visible):
    return context_in(folder).fit("ranker", with_overrides(PLAIN, overrides), events)


def ndcg(model, queries=FOLD.held_out.queries):
    return Metric("ndcg", 10).of(model.top_k(queries, 10).items, FOLD.held_out.targets)


@pytest.fixture(scope="module")
def kdd_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kdd")
    write_kdd_folder(folder)
    return folder


@pytest.mark.parametrize("objective", ["binary", "softmax", "lambdarank"])
@pytest.mark.parametrize("library", ["catboost", "lightgbm"])
def test_every_objective_learns_the_direction_that_its_source_ignores(library, objective, tmp_path):
    overrides = {"boosters.trees.library": library, "boosters.trees.objective": objective, "sampling.negatives": 10}
    model = fit(tmp_path, overrides | {"sampling.rare_weight": 2})
    assert min(ndcg(model), ndcg(model, FOLD.held_out.queries.bare())) > ndcg(model.members()["cf"]) + 0.03
    assert sum(model.state.importances.values()) == pytest.approx(1)
    assert model.prefers() == {"time", "coming.time"} and not model.needs()


@pytest.mark.parametrize("objective", ["binary", "softmax", "lambdarank"])
@pytest.mark.parametrize("library", ["catboost", "lightgbm"])
def test_every_objective_learns_from_sets_what_is_bought_again(library, objective, tmp_path):
    overrides = {"boosters.trees.library": library, "boosters.trees.objective": objective, "features.habit": True}
    overrides |= {"sampling.samples": 2, "sampling.negatives": 8, "sources.cf.model": {"kind": "popularity"}}
    config = with_overrides(PLAIN, overrides | {"sources.cf.candidates": 60})
    model = context_in(tmp_path, repeats=True).fit("ranker", config, BASKETS.visible)
    items = model.top_k(BASKETS.held_out.queries, 6).items
    assert Metric("recall", 6).of(items, BASKETS.held_out.targets) > 0.45  # chance is 0.1


def test_each_sample_has_all_of_a_querys_retrieved_targets_and_negatives_of_its_own(tmp_path):
    context, held_out = context_in(tmp_path, repeats=True), BASKETS.held_out
    config = with_overrides(PLAIN, {"sampling.samples": 3, "sampling.negatives": 4})
    model = context.fit("ranker", config, BASKETS.visible)
    pipeline = model.boosted.pipeline
    rows, _ = RowSampler(pipeline, model.state.median_degrees, context).sample(
        held_out, np.random.default_rng(0), Budget()
    )
    items = pipeline.retrieval.unite(held_out.queries, pipeline.retrieval.propose(held_out.queries), model.catalogue)
    n_found = hits_among(items, held_out.targets).sum(axis=1)
    n_asked, n_found = held_out.targets.sizes[n_found > 0], n_found[n_found > 0]
    assert n_found.max() > 2 and (n_asked > n_found).any()
    for sample in map(rows.sample, range(3)):
        starts, sizes = sample.bounds[:-1], np.diff(sample.bounds)
        np.testing.assert_array_equal(sizes, n_found + np.ceil(4 * np.sqrt(n_found)))
        np.testing.assert_array_equal(sample.labels, np.arange(len(sample)) < (starts + n_found).repeat(sizes))
        ideal_gains = np.cumsum(1 / np.log2(np.arange(2, 12)))[n_asked - 1]
        np.testing.assert_allclose(sample.weights, (1 / ideal_gains).repeat(sizes), rtol=1e-6)


def test_other_boosters_reuse_the_sources_and_the_rows(tmp_path):
    fit(tmp_path)
    stages = set((tmp_path / "stages").iterdir())
    model = fit(tmp_path, {"boosters.trees.dart": True, "screen": 5, "adjustment.rare_boost": 2})
    assert {path.name for path in set((tmp_path / "stages").iterdir()) - stages} == {model.key}
    screened = list(model.state.screening)
    assert set(model.state.columns) & set(screened) == set(screened[:5])
    assert "timing.pause" in model.state.columns


def test_a_ranker_fitted_and_loaded_in_pieces_equals_one_fitted_whole(tmp_path, request):
    whole = fit(tmp_path / "whole").top_k(FOLD.held_out.queries, 10)
    request.getfixturevalue("small_pieces")
    key = fit(tmp_path / "pieces").key
    np.testing.assert_equal(Store(tmp_path / "pieces" / "stages").load(key).top_k(FOLD.held_out.queries, 10), whole)


def test_levels_add_training_queries_up_to_the_cap(tmp_path):
    one, two, capped = (
        fit(tmp_path, {"sampling.levels": levels, "sampling.queries": most}).state.training_queries
        for levels, most in [(1, 9999), (2, 9999), (2, 100)]
    )
    assert 80 < capped <= 100 and two > 1.7 * one


def test_the_boost_trades_overall_accuracy_for_rare_items(tmp_path):
    plain, boosted = (
        fit(tmp_path, {"check_share": 0.4}),
        fit(tmp_path, {"check_share": 0.4, "adjustment.rare_boost": 8}),
    )
    first, *_, last = plain.state.rare_curve
    assert last["rare_ndcg@10"] > first["rare_ndcg@10"] and last["ndcg@10"] < first["ndcg@10"]
    shown = [FOLD.visible.counts[model.top_k(FOLD.held_out.queries, 3).items].mean() for model in (plain, boosted)]
    assert shown[1] < shown[0]


def test_a_ranker_that_loses_to_a_source_gives_way_to_it(tmp_path):
    blind = {"features": {"sources": False, "co_occurrence": False}, "fallback": True, "check_share": 0.3}
    model = Store(tmp_path / "stages").load(fit(tmp_path, blind).key)
    assert model.state.fallback == "cf" and model.refit_config() == PLAIN.sources["cf"].model
    assert ndcg(model) == ndcg(model.members()["cf"])
    assert fit(tmp_path, {"fallback": True, "check_share": 0.3}).state.fallback is None


def test_on_a_small_log_every_query_is_learned_from_and_checked_by_boosters_that_never_saw_it(tmp_path):
    noise = replace(FOLD.visible, items=np.random.default_rng(0).integers(200, size=len(FOLD.visible), dtype=np.int32))
    rote = {
        "boosters.trees.leaf_rows": 1,
        "boosters.trees.leaves": 64,
        "boosters.trees.depth": 12,
        "sources.cf.candidates": 200,
    }
    crossed, plain = (fit(tmp_path, rote | {"fallback": fallback}, noise).state for fallback in (True, False))
    assert crossed.training_queries > 1.05 * plain.training_queries
    assert crossed.checks.ranker < 0.05  # chance is 0.023


def test_fold_models_of_which_some_gave_way_are_mixed_on_one_scale(tmp_path):
    blind = {"features": {"sources": False, "co_occurrence": False}, "fallback": True}
    models = [fit(tmp_path, blind), fit(tmp_path)]
    mean = mean_of(models, [FOLD, FOLD], FOLD.visible.counts)
    for name, model in mean.parts.items():
        ranking = calibrated(model.top_k(FOLD.held_out.queries, 10), mean.state.calibrations[name])
        hits = ranking.items == FOLD.held_out.targets.values[:, None]
        assert ranking.scores.sum() == pytest.approx(hits.sum(), rel=0.15)


def test_a_tiny_log_is_answered_by_a_source(tmp_path):
    events = Events.from_lists([[0, 1, 2, 3], [1, 2, 3, 4]], 5)
    model = fit(tmp_path, events=events)
    assert model.state.fallback == "cf"
    assert model.top_k(Queries(Events.from_lists([[0, 1]], 5)), 1).items.tolist() == [[2]]


@pytest.mark.parametrize("library", ["catboost", "lightgbm"])
def test_boosting_stops_at_the_deadline(library, tmp_path):
    config = with_overrides(PLAIN, {"boosters.trees.library": library, "boosters.trees.trees": 10**6})
    started = time.time()
    model = replace(context_in(tmp_path), budget=Budget(started + 0.5)).fit("ranker", config, FOLD.visible)
    assert time.time() - started < 15 and ndcg(model) > 0.2
    assert model.state.completed < 0.1


def test_a_feature_is_one_function(tmp_path):
    @feature()
    def ring(batch):
        return {"ahead": (batch.items - batch.history.newest(1).items[:, None]) % 200}

    try:
        assert next(iter(fit(tmp_path, {"features.ring": True}).state.importances)) == "ring.ahead"
    finally:
        del FEATURES["ring"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features.timings": True}, "Did you mean 'timing'"),
        ({"features.phase_profile": True}, "reads past the query"),
        ({"sources.later": {"model": {"kind": "item_cf"}, "reads": "later"}}, "needs `contest: true`"),
        ({"sources.cf.candidates": 0}, "must propose"),
        ({"boosters.trees.weight": 0}, "weight"),
        ({"sources.text": {"model": {"kind": "content"}}}, "Pass --items"),
        ({"sources.cf.model.embeddings.cf": {"model": {"kind": "item_cf"}}}, "has no item vectors"),
    ],
)
def test_a_mistake_in_the_spec_is_named(overrides, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        fit(tmp_path, overrides)


def test_under_the_time_split_no_event_from_a_querys_time_on_changes_its_scores(tmp_path):
    events, config = ring_events(n_sequences=400), shrunk(load_spec("debias_ranker").config)
    held_out = split_by_time(events).held_out
    earliest = held_out.queries.coming["time"].argmin()
    later = events.times >= held_out.queries.coming["time"][earliest]
    changed = replace(events, items=np.where(later, events.items[::-1], events.items), times=events.times + 999 * later)
    changed.times[events.times == held_out.queries.coming["time"][earliest]] -= 999
    rankings = []
    for name, log in (("one", events), ("other", changed)):
        fold = split_by_time(log)
        model = context_in(tmp_path / name, split="time").fit("ranker", config, fold.visible)
        rankings.append(model.top_k(fold.held_out.queries.take([earliest]), 50))
    assert model.state.fallback is None
    np.testing.assert_array_equal(*rankings)


def test_a_held_out_click_leaves_no_trace_in_what_is_visible(kdd_folder):
    events = read_kdd(kdd_folder).events
    fold, targets = split_clicks(events), np.full(events.n_sequences, -1)
    targets[np.searchsorted(events.keys, fold.held_out.queries.history.keys)] = fold.held_out.targets.values
    unclicked = np.flatnonzero(events.counts == 0)[0]
    other = split_clicks(
        replace(
            events, items=np.where(events.items == targets[events.owners], unclicked, events.items).astype(np.int32)
        )
    )
    assert (other.held_out.targets.values == unclicked).all()
    assert other.visible.fingerprint == fold.visible.fingerprint
    assert other.held_out.queries.history.fingerprint == fold.held_out.queries.history.fingerprint


def test_in_a_contest_each_phase_has_the_median_degree_of_its_own_targets(kdd_folder, tmp_path):
    events = read_kdd(kdd_folder).events
    inner = fit_inner_stage(with_overrides(PLAIN, {"contest": True}), events, context_in(tmp_path))
    visible, held_out = inner.pipeline.archive.events, inner.queries.remaining
    for phase in (0, 7):
        lines = [visible.items[visible.columns["phases"] >> earlier & 1 == 1] for earlier in range(phase + 1)]
        degrees = np.bincount(np.concatenate(lines))[held_out.targets.values[held_out.queries.coming["phase"] == phase]]
        assert inner.medians[phase] == statistics.median_high(degrees)
    assert inner.medians[-1] == statistics.median_high(visible.counts[held_out.targets.values])


def test_the_contest_spec_goes_from_the_official_folder_to_fifty_items_a_query(kdd_folder, tmp_path):
    small = {"boosters.catboost.trees": 20, "boosters.lightgbm.trees": 10, "sampling.samples": 2, "screen": None}
    fitted = nextstop.fit("debias_contest", kdd_folder, out=tmp_path / "run", overrides=small, epochs=1, quiet=True)
    metrics, log = fitted.metrics, read_kdd(kdd_folder)
    assert metrics["label"] == "contest" and metrics["repeats"] == "exclude"
    assert metrics["kdd_all_ndcg@50_full"] > 2 * metrics["leaderboard"]["popularity"]["scores"]["kdd_all_ndcg@50_full"]
    assert {"content.text_max", "content.later_image_mean", "sources.sasrec_scores"} <= set(metrics["facts"]["columns"])

    run = nextstop.load(tmp_path / "run")
    assert (run.recommend(kdd_folder, 50).groupby("sequence_id")["item_id"].nunique() == 50).sum() == len(log.queries)
    items, scores = run.rank(log.queries, 10)
    for query in np.flatnonzero(scores[:, -1] > 0):
        own = log.events.keys[log.events.owners] == log.queries.history.keys[query]
        in_phase = log.events.columns["phases"] >> log.queries.coming["phase"][query] & 1 == 1
        assert set(items[query]) <= set(log.events.items[in_phase]) - set(log.events.items[own])
