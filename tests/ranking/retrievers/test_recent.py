"""Live counts against their formulas in plain Python, and the rule that no query reads its own time or later."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from datamodules.clock import SECOND
from datamodules.layout import splitter_of
from datamodules.live import REACH, WITNESSES, Live
from datamodules.options import DataOptions
from datamodules.reading import read_log
from nextstop.specs import built_in, load_spec
from ranking.retrievers import recent
from ranking.retrievers.fading import PAIR_DECAY, predecessors
from tests.support import PURCHASES, baskets, context_in, news, shrunk

HALF_LIFE = 20 * 86_400
"""So long that no event is too old to be read."""
EVENTS = read_log(news(300), DataOptions(predict="event")).events
(FOLD,) = splitter_of(EVENTS).folds("time")
QUERIES = FOLD.held_out.queries
EVERY_ITEM = np.tile(np.arange(EVENTS.n_items, dtype=np.int32), (len(QUERIES), 1))


def fitted(name, folder, *overrides):
    return context_in(folder, "time", repeats=True).fit(name, load_spec(name, overrides).config, FOLD.visible)


def weights_at(moment):
    """Each event's faded weight for a query at this moment."""
    later = np.sort(EVENTS.times[(EVENTS.times >= FOLD.cut) & (EVENTS.times < moment)])
    now = later[-WITNESSES] if len(later) >= WITNESSES else FOLD.visible.times.max()
    return np.where(EVENTS.times < moment, 0.5 ** ((now - EVENTS.times).clip(min=0) / SECOND / HALF_LIFE), 0)


def plain_pairs(anchor, weights, backward=False):
    sums = np.zeros(EVENTS.n_items)
    for row, position in enumerate(EVENTS.positions):
        for distance in range(1, min(REACH, position) + 1):
            first, second = EVENTS.items[[row - distance, row]][:: -1 if backward else 1]
            if first == anchor:
                sums[second] += weights[row] * PAIR_DECAY ** (distance - 1)
    return sums / (sums.sum() + 1)


def known_history(number):
    moment = FOLD.held_out.times[number]
    return [
        item for item in QUERIES.history.take([number]).items if (EVENTS.times[EVENTS.items == item] < moment).any()
    ]


def test_trending_is_the_share_of_the_faded_events(tmp_path):
    scores = fitted("trending", tmp_path, f"half_life={HALF_LIFE}").score(QUERIES, EVERY_ITEM)
    for own, moment in zip(scores, FOLD.held_out.times, strict=True):
        sums = np.bincount(EVENTS.items, weights_at(moment))
        np.testing.assert_allclose(own, sums / sums.sum(), rtol=1e-4)


def test_recent_pairs_are_shares_of_the_faded_successors(tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "BACKOFF_WEIGHT", 0)
    model = fitted("recent_pairs", tmp_path, f"half_life={HALF_LIFE}", "history=2", "decay=0.3")
    scores = model.score(QUERIES, EVERY_ITEM)
    for number in range(0, len(QUERIES), 4):
        weights = weights_at(FOLD.held_out.times[number])
        newest = known_history(number)[::-1][:2]
        expected = sum(0.3**age * plain_pairs(item, weights) for age, item in enumerate(newest))
        np.testing.assert_allclose(scores[number], expected, rtol=1e-4)


def test_the_counts_that_features_read(tmp_path):
    live = fitted("trending", tmp_path).live_for(QUERIES)
    since = live.now - 86_400 * SECOND
    counts = live.counts(EVERY_ITEM, np.arange(len(QUERIES))[:, None], since[:, None])
    ages, idle_times = live.lifetimes(EVERY_ITEM)
    anchors = QUERIES.history.newest(1)
    backward = recent.pairs_of(anchors, live, predecessors, HALF_LIFE * SECOND, 1).sums(EVERY_ITEM)
    for number in range(0, len(QUERIES), 4):
        is_seen = EVENTS.times < live.moments[number]
        assert Counter(dict(enumerate(counts[number]))) == Counter(
            EVENTS.items[is_seen & (EVENTS.times >= since[number])]
        )
        gaps = [live.now[number] - EVENTS.times[is_seen & (EVENTS.items == item)] for item in range(EVENTS.n_items)]
        np.testing.assert_allclose(ages[number], [max(own, default=np.nan) for own in gaps], rtol=1e-6)
        np.testing.assert_allclose(idle_times[number], [min(own, default=np.nan) for own in gaps], rtol=1e-6)
        expected = plain_pairs(anchors.items[number], weights_at(live.moments[number]), backward=True)
        np.testing.assert_allclose(backward[number], expected, rtol=1e-4)
    np.testing.assert_array_equal(live.totals(since[:, None])[:, 0], counts.sum(axis=1))


@pytest.mark.parametrize("name", ["trending", "recent_pairs"])
def test_it_makes_no_difference_how_the_events_are_cut_into_segments(name, tmp_path):
    model = fitted(name, tmp_path)
    (whole,) = QUERIES.live.segments
    parts = tuple(whole.take(rows) for rows in np.array_split(np.arange(len(whole)), 7))
    in_parts = replace(QUERIES, live=replace(QUERIES.live, segments=parts))
    np.testing.assert_allclose(model.score(in_parts, EVERY_ITEM), model.score(QUERIES, EVERY_ITEM), rtol=1e-5)


def test_the_half_life_follows_the_pace_of_the_log(tmp_path):
    def chosen(frame):
        return context_in(tmp_path).fit("model", load_spec("trending").config, read_log(frame).events).state.half_life

    frame = news()
    assert 3_000 < chosen(frame) < 100_000  # an article is out for 160,000 seconds
    assert chosen(frame.assign(timestamp=frame["timestamp"] * 10 - 16 * 10**9)) == pytest.approx(10 * chosen(frame))


def test_an_item_is_not_counted_before_its_launch(tmp_path):
    frame = news(300)
    last = frame["item_id"].iloc[-1]
    for launch, is_offered in ((frame["timestamp"].min(), True), (frame["timestamp"].max() + 1, False)):
        table = frame[["item_id"]].tail(1).assign(available_from=launch)
        log = read_log(frame, items=table)
        (fold,) = splitter_of(log.events).folds("time")
        model = context_in(tmp_path, repeats=True).fit("model", load_spec("trending").config, fold.visible)
        assert (log.vocabulary.encode([last]) in model.top_k(fold.held_out.queries, 20).items) == is_offered


LOGS = {"news": read_log(news(400)).events, "baskets": read_log(baskets(), PURCHASES).events}
HONEST = [name for name in built_in() if not load_spec(name).config.reads_past_query]


@pytest.mark.parametrize(
    ("name", "log"), [*((name, "news") for name in HONEST), *((name, "baskets") for name in ("auto", "recent_pairs"))]
)
def test_poisoning_the_events_from_a_querys_time_on_changes_nothing_in_its_answer(name, log, tmp_path):
    events = LOGS[log]
    (fold,) = splitter_of(events).folds("time")
    config = shrunk(load_spec(name, ["fallback=false"] if name == "auto" else []).config)
    model = context_in(tmp_path, "time", repeats=log == "baskets").fit(name, config, fold.visible)
    before = model.top_k(fold.held_out.queries, 20)
    random = np.random.default_rng(0)
    for moment in np.sort(fold.held_out.times)[[0, 10, -5]]:
        poison = random.integers(events.n_items, size=len(events), dtype=np.int32)
        poisoned = replace(events, items=np.where(events.times >= moment, poison, events.items))
        (other,) = splitter_of(poisoned).folds("time")
        after = model.top_k(other.held_out.queries, 20)
        is_earlier = fold.held_out.times <= moment
        np.testing.assert_allclose(after.take(is_earlier), before.take(is_earlier), rtol=1e-6)
    if model.reads_live and name not in ("buy_again", "most_bought"):
        blind = replace(fold.held_out.queries, live=Live.whole([], len(fold.held_out)))
        assert (model.top_k(blind, 20).items != before.items).any()
