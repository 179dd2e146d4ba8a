from dataclasses import replace

import numpy as np
import pytest

from datamodules.events import Events
from datamodules.layout import splitter_of
from datamodules.reading import read_log
from datamodules.validation.samples import sample
from datamodules.validation.splits import Splitter
from tests.support import clicks


def numbered(seed, longest=12):
    """A random log with tied times, in which each event is an item of its own."""
    events = read_log(clicks(80, seed=seed, longest=longest)).events
    events = events.take(slice(None), np.random.default_rng(seed).integers(1, events.lengths + 1))
    schema = events.schema.model_copy(update={"n_items": len(events)})
    return replace(events, schema=schema, items=np.arange(len(events), dtype=np.int32), times=events.times // 10**13)


@pytest.mark.parametrize("name", ["time", "last", "folds"])
@pytest.mark.parametrize("seed", range(8))
def test_a_target_is_never_visible_and_its_history_is_all_that_precedes_it(name, seed):
    events = numbered(seed)
    outer = splitter_of(events, seed).folds(name)
    for fold in [*outer, splitter_of(outer[0].visible, seed).inner_fold(name)]:
        history, targets = fold.held_out.queries.history, fold.held_out.targets.values
        assert not np.isin(targets, fold.visible.items).any()
        np.testing.assert_array_equal(history.lengths, events.positions[targets])
        np.testing.assert_array_equal(history.items[history.offsets[1:] - 1], targets - 1)
        assert len(set(history.keys)) == len(targets)


@pytest.mark.parametrize("name", ["time", "last", "folds"])
@pytest.mark.parametrize("seed", range(4))
def test_a_few_long_sequences_teach_several_queries_each_and_none_is_visible(name, seed):
    events = numbered(seed, longest=150)
    fold = splitter_of(events, seed).ranker_fold(name)
    history, targets = fold.held_out.queries.history, fold.held_out.targets.values
    assert len(set(targets)) == len(targets) > 2 * len(set(history.keys))
    assert len(fold.visible) > (0.6 if name == "folds" else 0.85) * len(events)
    np.testing.assert_array_equal(history.items[history.offsets[1:] - 1], targets - 1)
    later = events.items[
        [row for target in targets for row in range(target, events.offsets[events.owners[target] + 1])]
    ]
    assert not np.isin(later, fold.visible.items).any()
    assert name != "time" or fold.visible.times.max() < events.times[targets].min()


def test_teaching_leaves_most_trips_finished():
    trips = read_log(None).events
    fold = splitter_of(trips).ranker_fold("folds")
    assert 0.25 < len(fold.held_out) / splitter_of(trips).finished.sum() < 0.4
    assert splitter_of(fold.visible).finished.sum() == splitter_of(trips).finished.sum() - len(fold.held_out)


@pytest.mark.parametrize("seed", range(8))
def test_the_time_split_fits_only_on_what_precedes_the_cut(seed):
    events = numbered(seed)
    (fold,) = splitter_of(events, seed).folds("time")
    cut = np.delete(events.times, fold.visible.items).min()
    assert fold.visible.times.max() < cut <= events.times[fold.held_out.targets.values].min()
    assert 0.85 < len(fold.visible) / len(events) <= 0.9
    assert len(fold.held_out) == ((events.times[events.offsets[1:] - 1] >= cut) & (events.lengths > 1)).sum()


def test_folds_hold_each_finished_trip_out_once_and_always_show_the_test_trips():
    events = read_log(None).events
    folds, open_trips = splitter_of(events).folds("folds"), set(events.keys[~splitter_of(events).finished])
    held = np.concatenate([fold.held_out.queries.history.keys for fold in folds])
    assert open_trips and sorted(held) == sorted(events.keys[splitter_of(events).finished & (events.lengths > 1)])
    for fold in folds:
        assert open_trips <= set(fold.visible.keys)
        assert not set(fold.visible.keys) & set(fold.held_out.queries.history.keys)
        assert "checkout" in fold.held_out.queries.coming and "hotel_country" not in fold.held_out.queries.coming


def test_defaults():
    frame = clicks(20)
    logs = [read_log(source).events for source in (frame, frame.drop(columns="timestamp"), None)]
    assert [splitter_of(log).default for log in logs] == ["time", "last", "folds"]


def test_the_repeat_policy_does_not_look_at_targets():
    events = Events.from_lists([[0, 1, 2, 0]] * 9, 3)
    assert [splitter_of(events).allows_repeats(name) for name in ("none", "last", "folds")] == [True, False, False]


def targets_of(folds):
    return np.concatenate([fold.held_out.targets.values for fold in folds])


@pytest.mark.parametrize("name", ["time", "last", "folds"])
def test_above_the_limit_only_the_queries_are_fewer(name, small_pieces):
    events = numbered(0, longest=150)
    whole = Splitter(events).folds(name)
    sampled = Splitter(events, limit=7).folds(name)
    assert len(targets_of(sampled)) == 7 and set(targets_of(sampled)) < set(targets_of(whole))
    assert sampled[0].held_out.share == 7 / len(targets_of(whole)) and whole[0].held_out.share == 1
    assert [fold.visible.fingerprint for fold in sampled] == [fold.visible.fingerprint for fold in whole]
    assert len(Splitter(events, limit=3).inner_fold(name).held_out) == 3
    assert len(Splitter(events, limit=3).ranker_fold(name).held_out) == 3


def test_a_smaller_sample_is_the_same_with_and_without_the_limit(small_pieces):
    events = read_log(clicks(500)).events
    whole, limited = (Splitter(events, 3, limit).folds("last")[0].held_out for limit in (500, 200))
    assert sample(whole, 50, 3).fingerprint == sample(limited, 50, 3).fingerprint


def test_a_sample_is_seeded():
    held_out = splitter_of(numbered(0)).folds("last")[0].held_out
    first, again, other = (sample(held_out, 10, seed).targets.values.tolist() for seed in (0, 0, 1))
    assert len(first) == 10 and first == again != other
