"""Every registered feature is the same in training and in serving, and only a contest's sees past the query."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from datamodules.events import Queries
from datamodules.layout import splitter_of
from datamodules.logs.from_lists import queries_from_lists
from datamodules.options import TIME, Column
from datamodules.reading import read_log
from datamodules.validation.metrics import hits_among
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
from nextstop.specs import register_kinds
from ranking.features.archive import Archive
from ranking.features.registry import FEATURES, Batch, compute, find
from ranking.ranker.candidates import Retrieval
from ranking.ranker.config import RankerConfig
from ranking.ranker.row_sampling import RowSampler
from ranking.ranker.training import fit_inner_stage
from tests.support import PURCHASES, baskets, clicks, context_in
from zoo.budget import Budget
from zoo.store import Store

register_kinds()
find([], contest=True)
BUILT_IN = {name: entry for name, entry in FEATURES.items() if entry.function.__module__.startswith("ranking.")}
COLUMNS = {TIME: Column(kind="time", known=True), "shop": Column(kind="categorical"), "price": Column(kind="numeric")}
FRAME = clicks().assign(shop=lambda frame: frame.index % 3, price=lambda frame: frame.index % 7)
ITEMS = pd.DataFrame({"item_id": [f"i{n}" for n in range(60)], "brand": [f"b{n // 6}" for n in range(60)]})
LOG = read_log(FRAME, columns=COLUMNS, items=ITEMS)
FOLD = split_last(LOG.events)
ASKED = FOLD.held_out.take(np.arange(30))
ONLY_ON_BASKETS = {"habit", "rhythm", "season", "baskets", "event_types", "weights"}
FROM_ARCHIVE = [name for name in BUILT_IN if name != "live"]
"""`live` reads its sources' events. test_recent.py poisons those, and test_live.py replays them through a server."""
ON_CLICKS = [name for name in FROM_ARCHIVE if name not in ONLY_ON_BASKETS]
ON_BASKETS = [name for name in FROM_ARCHIVE if not BUILT_IN[name].contest]
LINES = baskets().assign(shop=lambda frame: frame.index % 3, price=lambda frame: frame.index % 7)
LINES["timestamp"] = 12 * LINES["timestamp"] - 11 * 1_700_000_000  # over years, so that there are seasons
BASKET_LOG = read_log(LINES, PURCHASES, COLUMNS, items=ITEMS)
BASKET_FOLD = split_last(BASKET_LOG.events)
BASKETS_ASKED = BASKET_FOLD.held_out.take(np.arange(30))


def config_with(names, contest=False, epochs=1):
    sources = {
        "cf": {"model": {"kind": "item_cf"}, "candidates": 12},
        "network": {"model": {"kind": "sasrec", "width": 8, "train": {"epochs": epochs, "max_epochs": 1}}},
    }
    return RankerConfig(
        sources=sources,
        features=dict.fromkeys(names, True),
        boosters={"trees": {"library": "lightgbm", "trees": 10}},
        contest=contest,
    )


@pytest.fixture(scope="module")
def rankers(tmp_path_factory):
    """With and without the contest's features: the ranker as it was fitted, and as it is loaded."""
    folder, found = tmp_path_factory.mktemp("rankers"), {}
    for contest in (False, True):
        names = [name for name, entry in BUILT_IN.items() if contest or not entry.contest]
        model = context_in(folder).fit("ranker", config_with(names, contest), FOLD.visible)
        found[contest] = model, Store(folder / "stages").load(model.key)
    return found


@pytest.fixture(scope="module")
def basket_ranker(tmp_path_factory):
    """As it was fitted, and as it is loaded."""
    folder = tmp_path_factory.mktemp("baskets")
    model = context_in(folder, repeats=True).fit("ranker", config_with(ON_BASKETS), BASKET_FOLD.visible)
    return model, Store(folder / "stages").load(model.key)


def batch_of(model, queries, archive=None):
    pipeline = model.boosted.pipeline
    items = pipeline.retrieval.unite(queries, pipeline.retrieval.propose(queries), model.catalogue)
    candidates = pipeline.retrieval.score(queries, items)
    return Batch(queries, candidates, archive or pipeline.archive, pipeline.sources, model.config.contest)


def as_a_client_sends(queries):
    ids = LOG.sequence_ids[np.searchsorted(LOG.events.keys, queries.history.keys)]
    rows = [FRAME[FRAME["session_id"] == name] for name in ids]
    per_event = {name: [own[name].tolist()[:-1] for own in rows] for name in FRAME}
    return queries_from_lists(
        per_event["item_id"],
        LOG.vocabulary,
        LOG.events.schema,
        times=per_event["timestamp"],
        fields={name: per_event[name] for name in ("shop", "price")},
        coming={TIME: [own["timestamp"].iloc[-1] for own in rows]},
        ids=list(ids),
    )


@pytest.mark.parametrize("name", ON_CLICKS)
def test_a_feature_is_the_same_in_training_and_in_serving(rankers, name, tmp_path):
    fitted, loaded = rankers[BUILT_IN[name].contest]
    sampler = RowSampler(fitted.boosted.pipeline, fitted.state.median_degrees, context_in(tmp_path))
    rows, _ = sampler.sample(ASKED, np.random.default_rng(0), Budget())
    batch = batch_of(loaded, as_a_client_sends(ASKED.queries))
    served = compute({name: BUILT_IN[name]}, batch)
    is_target = batch.items == ASKED.targets.values[:, None]
    assert served and is_target.sum() > 20
    for column, values in served.items():
        expected = rows.columns[column][rows.labels]
        np.testing.assert_allclose(
            np.broadcast_to(values, is_target.shape)[is_target], expected, 1e-4, 1e-6, err_msg=column
        )


def as_a_client_sends_baskets(queries):
    """With the lines in any order."""
    ids = BASKET_LOG.sequence_ids[np.searchsorted(BASKET_LOG.events.keys, queries.history.keys)]
    moments, shuffled = queries.coming[TIME] // 10**9, LINES.sample(frac=1, random_state=0)
    rows = [
        shuffled[(shuffled["user_id"] == name) & (shuffled["timestamp"] < moment)]
        for name, moment in zip(ids, moments, strict=True)
    ]
    per_event = {name: [own[name].tolist() for own in rows] for name in LINES}
    return queries_from_lists(
        per_event["item_id"],
        BASKET_LOG.vocabulary,
        BASKET_LOG.events.schema,
        times=per_event["timestamp"],
        fields={name: per_event[name] for name in ("shop", "price")},
        coming={TIME: moments},
        ids=list(ids),
        options=BASKET_LOG.options,
        marks={"types": per_event["event"], "weights": per_event["quantity"]},
    )


def test_on_baskets_every_feature_is_the_same_in_training_and_in_serving(basket_ranker, tmp_path):
    fitted, loaded = basket_ranker
    sampler = RowSampler(fitted.boosted.pipeline, fitted.state.median_degrees, context_in(tmp_path))
    rows, _ = sampler.sample(BASKETS_ASKED, np.random.default_rng(0), Budget())
    batch = batch_of(loaded, as_a_client_sends_baskets(BASKETS_ASKED.queries))
    served = compute(loaded.boosted.pipeline.features, batch)
    is_target = hits_among(batch.items, BASKETS_ASKED.targets)
    assert served.keys() == rows.columns.keys() and is_target.sum() > len(BASKETS_ASKED)
    assert {column.partition(".")[0] for column in served} >= ONLY_ON_BASKETS
    owners, _ = is_target.nonzero()
    for column, values in served.items():
        both = np.broadcast_to(values, is_target.shape)[is_target], rows.columns[column][rows.labels]
        in_order = [own[np.lexsort((own, owners))] for own in both]  # a query's targets stand in a random order
        np.testing.assert_allclose(*in_order, 1e-4, 1e-6, err_msg=column)


def test_on_baskets_no_feature_depends_on_the_other_queries_or_candidates(basket_ranker):
    model = basket_ranker[0]
    batch, features = batch_of(model, BASKETS_ASKED.queries), model.boosted.pipeline.features
    together = compute(features, batch)
    for row in (0, 11, 29):
        some = batch.candidates.take([row], np.array([[7, 2, 5]]))
        for column, values in compute(
            features, replace(batch, queries=batch.queries.take([row]), candidates=some)
        ).items():
            expected = np.broadcast_to(together[column], batch.items.shape)[[row], [[7, 2, 5]]]
            np.testing.assert_allclose(np.broadcast_to(values, (1, 3)), expected, 1e-5, 1e-6, err_msg=column)


def sees_a_poisoned_future(model, name, events, queries):
    query = queries.take(np.argsort(queries.coming[TIME])[15:16])
    moment = query.coming[TIME][0]
    copies = 1 + (events.times >= moment)
    doubled = events.gather(
        slice(None), np.arange(len(events)).repeat(copies), np.bincount(events.owners.repeat(copies))
    )

    def poisoned(values):
        return np.where(doubled.times >= moment, values[::-1], values)

    columns = {column: poisoned(values) for column, values in doubled.columns.items()}
    archive = Archive(
        replace(doubled, items=poisoned(doubled.items), columns=columns), model.boosted.pipeline.archive.period
    )
    clean, dirty = (compute({name: BUILT_IN[name]}, batch_of(model, query, log)) for log in (None, archive))
    assert clean
    return not all(np.allclose(clean[column], dirty[column], 1e-5, equal_nan=True) for column in clean)


@pytest.mark.parametrize("name", ON_CLICKS)
def test_only_a_contests_feature_sees_a_poisoned_future(rankers, name):
    contest = BUILT_IN[name].contest
    assert sees_a_poisoned_future(rankers[contest][0], name, FOLD.visible, ASKED.queries) == contest


@pytest.mark.parametrize("name", ON_BASKETS)
def test_on_baskets_no_feature_sees_the_asked_step_or_a_later_one(basket_ranker, name):
    model, queries = basket_ranker[0], split_last(BASKET_FOLD.visible).held_out.queries  # which the archive goes past
    assert not sees_a_poisoned_future(model, name, BASKET_FOLD.visible, queries)


def test_the_adjustment_counts_no_later_event(rankers):
    pipeline, queries = rankers[False][0].boosted.pipeline, ASKED.queries
    degrees = pipeline.degrees(queries, ASKED.targets.values[:, None], pipeline.retrieval.groups.of(queries))[:, 0]
    events = FOLD.visible
    before = (events.items == ASKED.targets.values[:, None]) & (events.times < queries.coming[TIME][:, None])
    assert degrees.tolist() == before.sum(axis=1).tolist()


@pytest.mark.parametrize(("latest", "named"), [(3, False), (1, True)])
def test_a_querys_own_sequence_is_no_evidence_when_only_its_latest_items_are_sent(rankers, latest, named):
    model, events = rankers[False][0], FOLD.visible
    own = np.flatnonzero(events.lengths > 8)[:1]
    history = events.take(own).newest(latest)
    query = Queries(history) if named else Queries(history).bare()
    others = Archive(events.take(np.delete(np.arange(events.n_sequences), own)), model.boosted.pipeline.archive.period)
    every_item = np.arange(events.n_items, dtype=np.int32)[None]
    batch = replace(batch_of(model, query), candidates=model.boosted.pipeline.retrieval.score(query, every_item))
    pairs = [
        FEATURES["co_occurrence"].function(replace(batch, archive=log))["pairs"] for log in (batch.archive, others)
    ]
    np.testing.assert_array_equal(*pairs)


@pytest.mark.parametrize("on_baskets", [False, True])
def test_no_feature_drifts_as_a_run_ages(rankers, basket_ranker, on_baskets):
    model = basket_ranker[0] if on_baskets else rankers[False][0]

    def features(days):
        history = (BASKETS_ASKED if on_baskets else ASKED).queries.history
        later = Queries(replace(history, times=history.times + days * 86_400 * 10**9))
        return compute(model.boosted.pipeline.features, batch_of(model, later))

    young, old = (features(3000), features(6000)) if on_baskets else (features(30), features(300))
    for column in young:
        np.testing.assert_array_equal(young[column], old[column], err_msg=column)


def test_a_filter_changes_no_score_and_leaves_lists_full(rankers):
    model, allowed = rankers[False][0], np.arange(60) % 2 == 0
    plain, filtered = (model.top_k(ASKED.queries, 12, mask) for mask in (None, allowed))
    for row in range(len(ASKED)):
        left = allowed[plain.items[row]] & (plain.scores[row] > 0)
        np.testing.assert_array_equal(filtered.items[row, : left.sum()], plain.items[row, left])
        np.testing.assert_array_equal(filtered.scores[row, : left.sum()], plain.scores[row, left])
    assert (filtered.items != NO_ITEM).all() and allowed[filtered.items].all()
    nearest = model.parts["cf"].top_k(ASKED.queries, 12, allowed)
    assert all(set(items[scores > 0]) <= set(own) for items, scores, own in zip(*nearest, filtered.items, strict=True))


def test_sources_stop_early_on_queries_that_neither_teach_nor_judge_the_boosters(tmp_path):
    context = context_in(tmp_path)
    inner = fit_inner_stage(config_with(["sources"], epochs=None), FOLD.visible, context)
    stopping, training, validation = (
        set(held_out.queries.history.keys)
        for held_out in (inner.queries.stopping, *inner.queries.training, *inner.queries.validation)
    )
    assert stopping and training and validation
    assert stopping.isdisjoint(training | validation) and training.isdisjoint(validation)
    network = inner.pipeline.sources["network"]
    assert (
        context.fit("again", network.config, inner.pipeline.archive.events, validation=inner.queries.stopping)
        is network
    )


def test_under_folds_a_ranker_also_learns_from_sequences_that_its_sources_never_saw():
    fold = splitter_of(LOG.events).ranker_fold("folds")
    assert 0.7 < np.isin(fold.held_out.queries.history.keys, fold.visible.keys).mean() < 0.9


def test_a_few_queries_get_the_lists_that_they_would_among_many(rankers):
    model = rankers[False][0]
    proposing = {name: source.model_copy(update={"candidates": 12}) for name, source in model.config.sources.items()}
    pipeline = model.boosted.pipeline
    retrieval = Retrieval(model.config.model_copy(update={"sources": proposing}), pipeline.sources, pipeline.archive)
    queries = replace(ASKED.queries, existing=np.arange(60) % 5 > 0)
    quick = retrieval.for_exactly(queries)
    assert quick is not retrieval
    np.testing.assert_equal(quick.propose(queries), retrieval.propose(queries))
    items = retrieval.unite(queries, retrieval.propose(queries), model.catalogue)
    np.testing.assert_equal(quick.score(queries, items), retrieval.score(queries, items))
