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
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
from nextstop.specs import register_kinds
from ranking.features.archive import Archive
from ranking.features.registry import FEATURES, Batch, compute, find
from ranking.ranker.config import RankerConfig
from ranking.ranker.row_sampling import RowSampler
from ranking.ranker.training import fit_inner_stage
from tests.support import clicks, context_in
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


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_feature_is_the_same_in_training_and_in_serving(rankers, name):
    fitted, loaded = rankers[BUILT_IN[name].contest]
    sampler = RowSampler(fitted.boosted.pipeline, fitted.state.median_degrees, context=None)
    rows, _ = sampler.sample(ASKED, np.random.default_rng(0), Budget())
    batch = batch_of(loaded, as_a_client_sends(ASKED.queries))
    served = compute({name: BUILT_IN[name]}, batch)
    is_target = batch.items == ASKED.targets[:, None]
    assert served and is_target.sum() > 20
    for column, values in served.items():
        expected = rows.columns[column][rows.labels]
        np.testing.assert_allclose(
            np.broadcast_to(values, is_target.shape)[is_target], expected, 1e-4, 1e-6, err_msg=column
        )


@pytest.mark.parametrize("name", BUILT_IN)
def test_only_a_contests_feature_sees_a_poisoned_future(rankers, name):
    model = rankers[BUILT_IN[name].contest][0]
    query = ASKED.queries.take(np.argsort(ASKED.queries.coming[TIME])[15:16])
    events, moment = FOLD.visible, query.coming[TIME][0]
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
    unchanged = all(np.allclose(clean[column], dirty[column], 1e-5, equal_nan=True) for column in clean)
    assert clean and unchanged != BUILT_IN[name].contest


def test_the_adjustment_counts_no_later_event(rankers):
    pipeline, queries = rankers[False][0].boosted.pipeline, ASKED.queries
    degrees = pipeline.degrees(queries, ASKED.targets[:, None], pipeline.retrieval.groups.of(queries))[:, 0]
    events = FOLD.visible
    before = (events.items == ASKED.targets[:, None]) & (events.times < queries.coming[TIME][:, None])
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


def test_no_feature_drifts_as_a_run_ages(rankers):
    model = rankers[False][0]

    def features(days):
        history = ASKED.queries.history
        later = Queries(replace(history, times=history.times + days * 86_400 * 10**9))
        return compute(model.boosted.pipeline.features, batch_of(model, later))

    young, old = features(30), features(300)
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
