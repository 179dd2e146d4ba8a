from collections import defaultdict
from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest

from datamodules.contests.kdd.clicks import read_kdd
from datamodules.contests.kdd.phases import split_clicks
from datamodules.events import Events, Queries
from datamodules.options import Column
from datamodules.reading import read_log
from datamodules.validation.splits import split_last
from ranking.features.archive import Archive, Period, Timeline
from ranking.features.co_occurrence import pair_statistics
from ranking.features.registry import Batch, compute, find
from ranking.features.similarity import cosine_summaries
from ranking.ranker.candidates import Candidates
from tests.generated import random_events, write_kdd_folder
from zoo.vectors.model import unit_rows


def every_item(n_queries, n_items):
    return np.tile(np.arange(n_items, dtype=np.int32), (n_queries, 1))


def columns_of(names, events, queries, contest=False):
    items = every_item(len(queries), events.n_items)
    return compute(
        find(names, contest),
        Batch(queries, Candidates(items, items, {}), Archive(events, Period.of(events)), {}, contest),
    )


@pytest.fixture(scope="module")
def fold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kdd")
    write_kdd_folder(folder, n_users=110, n_items=120, vectors=False)
    return split_clicks(read_kdd(folder).events)


def plain_pairs(events, history, now, horizon, median_gap):
    sequences = [
        (events.items[start:stop][kept], events.times[start:stop][kept])
        for start, stop in pairwise(events.offsets)
        for kept in [events.times[start:stop] < horizon]
    ]
    counts = np.bincount(events.items[events.times < horizon], minlength=events.n_items)
    sums, leasts = defaultdict(lambda: np.zeros(events.n_items)), defaultdict(lambda: np.full(events.n_items, np.nan))
    anchors, newest = defaultdict(set), list(enumerate(history[::-1]))
    for items, times in sequences:
        if items.tolist() == history[: len(items)].tolist():
            continue
        affinity = sum(0.8 ** (age / 2) / np.log(2 + counts[item]) * (items == item).sum() for age, item in newest)
        for age, item in newest:
            for a, b in permutations(range(len(items)), 2):
                if items[a] != item:
                    continue
                weight, gap = 0.8**age / np.log(1 + len(items)), abs(times[a] - times[b]) / median_gap
                near, quick = weight * 0.8 ** (abs(a - b) - 1), weight / (1 + gap / 2)
                side = "forward" if b > a else "backward"
                terms = {"pairs": 1, side: near, f"last_{side}": near * (age == 0), "previous": near * (age == 1)}
                terms |= {"share": near / counts[item], "affinity": weight * affinity**2, "quick": quick}
                terms |= {
                    "last_quick": quick * (age == 0),
                    "current": weight / (1 + abs(times[b] - now) / median_gap / 100),
                }
                for name, term in terms.items():
                    sums[name][items[b]] += term
                for name, value in {"steps": abs(a - b), "age": age, "gap": gap, "remoteness": 1 / affinity}.items():
                    leasts[name][items[b]] = np.fmin(leasts[name][items[b]], value)
                anchors[items[b]].add(age)
    return sums | leasts | {"anchors": [len(anchors[item]) for item in range(events.n_items)]}


def test_pair_statistics_equal_their_formulas():
    events = random_events(0)
    archive, history = Archive(events, Period.of(events)), events.take(np.flatnonzero(events.lengths > 3)[:3])
    now, horizon = np.array([300, 500, 700]), np.array([450, 10**6, 700])
    found = pair_statistics(archive, history, every_item(3, 25), now, horizon, False)
    for query in range(3):
        expected = plain_pairs(events, history.take([query]).items, now[query], horizon[query], 1 / archive.period.rate)
        assert set(expected) == set(found)
        for name, values in expected.items():
            np.testing.assert_allclose(found[name][query], values, rtol=1e-4, err_msg=name)


def test_pair_statistics_hold_where_sequences_compete_for_slots():
    """The sequences that the query reads lie scattered among many more than there are slots."""
    random = np.random.default_rng(0)
    pairs = [random.integers(10, size=2) if random.random() < 0.03 else [10] for _ in range(25_000)]
    events, history = Events.from_lists(pairs, 11), Events.from_lists([range(10)] * 2, 11)
    moments, history = np.full(2, 9), replace(history, keys=np.array([-1, -2]))
    found = pair_statistics(Archive(events, Period.of(events)), history, every_item(2, 11), moments, moments, False)
    expected = plain_pairs(events.take(np.flatnonzero(events.lengths > 1)), np.arange(10), 9, 9, 1)
    for name, values in found.items():
        np.testing.assert_allclose(values, [expected[name]] * 2, rtol=1e-4, err_msg=name)


def test_the_indexes_equal_plain_sorts(small_pieces):
    events = random_events(0)
    events = replace(events, times=events.times // 50)  # so that many are equal
    archive, rows = Archive(events, Period.of(events)), np.lexsort((events.times, events.items))
    np.testing.assert_array_equal(archive.occurrences.rows, rows)
    np.testing.assert_array_equal(archive.occurrences.owners, events.owners[rows])
    np.testing.assert_equal(Timeline.of(events.items, events.times, events.n_items), archive.timeline)
    np.testing.assert_array_equal(archive.timeline.times, events.times[rows])


@pytest.mark.parametrize("bare", [False, True])
def test_features_from_indexes_built_in_pieces_equal_those_built_whole(bare, request):
    trips = read_log(None).events.take(slice(300))
    prices = np.where(trips.items % 7, trips.times % 11, np.nan).astype(np.float32)
    schema = trips.schema.model_copy(update={"columns": trips.schema.columns | {"price": Column(kind="numeric")}})
    events = replace(trips, schema=schema, columns={**trips.columns, "price": prices})
    queries = split_last(events).held_out.queries.take(slice(9))
    names = ["popularity", "recent_popularity", "phase_popularity", "co_occurrence", "timing", "side_columns"]
    whole = columns_of(names, events, queries.bare() if bare else queries)
    request.getfixturevalue("small_pieces")
    for name, values in columns_of(names, events, queries.bare() if bare else queries).items():
        np.testing.assert_allclose(values, whole[name], rtol=1e-6, err_msg=name)


def test_cosine_summaries_equal_their_formulas():
    vectors = unit_rows(np.random.default_rng(0).normal(size=(30, 5)))
    vectors[[4, 18]] = 0
    found = cosine_summaries(vectors, Events.from_lists([range(20), [4]], 30), every_item(2, 30))
    cosines = np.where(vectors.any(axis=1), vectors[19:4:-1] @ vectors.T, np.nan)
    known, weights = np.delete(cosines, 1, axis=0), np.delete(0.7 ** np.arange(15), 1)
    expected = {"last": cosines[0], "previous": np.nan, "max": known.max(0), "mean": known.mean(0), "missing": 1}
    expected |= {"deviation": known.std(0), "recent": weights @ known / weights.sum()}
    for name, values in expected.items():
        np.testing.assert_allclose(found[name][0], values, atol=1e-5, err_msg=name)
    assert np.isnan(found["mean"][1]).all()


def test_counts_in_time_and_by_phase_equal_plain_counts(fold):
    events, queries = fold.visible, fold.held_out.queries.take(np.arange(8))
    causal = columns_of(["recent_popularity", "phase_popularity", "timing", "repeats"], events, queries)
    contest = columns_of(["phase_popularity", "phase_profile", "later_popularity"], events, queries, contest=True)
    window = (events.times.max() - events.times.min()) // 16

    def count(mask):
        return np.bincount(events.items[mask], minlength=events.n_items)

    for query, (now, phase) in enumerate(zip(queries.coming["time"], queries.coming["phase"], strict=True)):
        before, held = events.times < now, [events.columns["phases"] >> at & 1 == 1 for at in range(10)]
        latest = np.array(
            [events.times[before & (events.items == item)].max(initial=0) for item in range(events.n_items)]
        )
        expected = [
            (causal["recent_popularity.last_16th"], count(before & (events.times >= now - window))),
            (causal["phase_popularity.count"], count(before & held[phase])),
            (causal["timing.item_idle"], np.where(latest, now - latest, np.nan)),
            (causal["repeats.count"], queries.history.take([query]).counts),
            (contest["phase_popularity.count"], count(held[phase])),
            (contest["phase_profile.degree"], sum(map(count, held[: phase + 1]))),
            (contest["phase_profile.peak"], count(held[phase]) == np.max(list(map(count, held)), axis=0)),
            (contest["later_popularity.next_16th"], count(~before & (events.times < now + window))),
        ]
        for found, values in expected:
            np.testing.assert_allclose(found[query], values, rtol=1e-6)


@pytest.mark.parametrize("contest", [False, True])
def test_features_of_time_see_later_events_only_in_a_contest(fold, contest):
    names, events = ["co_occurrence", "recent_popularity", "phase_popularity", "timing"], fold.visible
    query = fold.held_out.queries.take(np.flatnonzero(fold.held_out.queries.coming["phase"] == 4)[:1])
    changed = replace(events, items=np.where(events.times >= query.coming["time"], events.items[::-1], events.items))
    one, other = (columns_of(names, log, query, contest) for log in (events, changed))
    assert all(np.array_equal(one[name], other[name], equal_nan=True) for name in one) != contest


def test_a_contest_reads_later_clicks_nearest_last_or_moved_before_the_history():
    events = random_events(1)
    archive, sequence = Archive(events, Period.of(events)), np.flatnonzero(events.lengths == 6)[:1]
    items, history = events.take(sequence).items.tolist(), events.take(sequence, np.array([2]))
    assert archive.later(history).items.tolist() == items[:1:-1]
    assert archive.shifted(history).items.tolist() == items[2:] + items[:2]
    assert (np.diff(archive.shifted(history).times) >= 0).all()
    assert not len(archive.later(replace(history, keys=np.array([999])))) and not len(
        archive.later(Queries(history).bare().history)
    )


def test_features_drop_out_where_the_log_lacks_times_or_content():
    events = random_events(2, timed=False)
    names = columns_of(
        ["co_occurrence", "timing", "phase_popularity", "content"], events, split_last(events).held_out.queries
    )
    assert {name.partition(".")[0] for name in names} == {"co_occurrence"} and "co_occurrence.gap" not in names


def test_side_columns_match_their_formulas():
    random, bare = np.random.default_rng(0), Events.from_lists(np.random.default_rng(1).integers(9, size=(30, 5)), 10)
    sides = {"shop": random.integers(3, size=150) * 10**12, "price": random.random(150).astype(np.float32)}
    sides["price"][::7] = np.nan
    kinds = {"shop": Column(kind="categorical", known=True), "price": Column(kind="numeric")}
    events = replace(bare, schema=bare.schema.model_copy(update={"columns": kinds}), columns=sides)
    queries = split_last(events).held_out.queries
    found = columns_of(["side_columns"], events, queries)
    for query, item in np.ndindex(30, 9):
        own, last = events.items == item, 5 * query + 3
        expected = {
            "shop_last": (sides["shop"][own] == sides["shop"][last]).mean(),
            "shop_coming": (sides["shop"][own] == sides["shop"][last + 1]).mean(),
            "price_last": np.nanmean(sides["price"][own]) - sides["price"][last],
        }
        values = {name.partition(".")[2]: column[query, item] for name, column in found.items()}
        assert values == pytest.approx(expected, abs=1e-6, nan_ok=True)
    assert not columns_of(["side_columns"], events, queries.bare())
