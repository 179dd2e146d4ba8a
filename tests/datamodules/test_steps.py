"""Steps and kinds of events, against the same on Python lists."""

from dataclasses import replace

import numpy as np
import pytest

from datamodules import steps
from datamodules.events import Events
from datamodules.kinds import count_kinds, kinds_of, marks_of, strengths
from datamodules.logs.marks import MAX_TYPES
from datamodules.options import IS_TARGET, TYPE, WEIGHT
from datamodules.utils.hashing import keys_of
from tests.datamodules.plain import GOALS, ROW, random_log, steps_of

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture(params=[("event", 0), ("target", 0), ("steps", 0), ("steps+target", 1)], ids=str)
def events(request):
    name, seed = request.param
    return random_log(GOALS[name], seed)


def test_starts_sizes_and_ages(events):
    plain = steps_of(events)
    starts = [step[0] for own in plain for step in own]
    assert np.flatnonzero(steps.step_starts(events)).tolist() == starts
    assert steps.step_heads(events).columns[ROW].tolist() == starts
    assert steps.step_sizes(events).tolist() == [len(step) for own in plain for step in own for _ in step]
    ages = [len(own) - 1 - number for own in plain for number, step in enumerate(own) for _ in step]
    assert steps.step_ages(events).tolist() == ages


@pytest.mark.parametrize("limit", [1, 3, 50])
def test_the_newest_steps_are_whole(events, limit):
    expected = [row for own in steps_of(events) for step in own[-limit:] for row in step]
    assert steps.newest_steps(events, limit).columns[ROW].tolist() == expected


def test_a_huge_step_is_cut_short():
    events = random_log(GOALS["steps"], 0, n_sequences=5, largest_step=900)
    assert steps.newest_steps(events, 2).lengths.max() == steps.MAX_EVENTS_IN_REACH


def test_a_repeat_is_of_an_earlier_step(events):
    previous, repeats = [], []
    for own in steps_of(events):
        last_rows = {}
        repeats.append(0)
        for step in own:
            previous += [last_rows.get(events.items[row], -1) for row in step]
            repeats[-1] += sum(events.items[row] in last_rows and events.is_target[row] for row in step)
            last_rows |= {events.items[row]: row for row in step}
    assert steps.previous_rows(events).tolist() == previous
    assert steps.count_repeats(events).tolist() == repeats


def test_unknown_items_do_not_repeat_each_other():
    assert steps.previous_rows(Events.from_lists([[-1, 2, -1, 2], [-1]], 3)).tolist() == [-1, -1, -1, 1, -1]


@pytest.mark.parametrize("sequences", [[], [0, 0]])
def test_no_events(events, sequences):
    empty = events.take(np.array(sequences, np.int64))
    for function in (steps.step_starts, steps.step_heads, steps.step_ages, steps.step_sizes, steps.previous_rows):
        assert len(function(empty)) == 0
    assert len(steps.newest_steps(empty, 2)) == len(strengths(empty)) == len(kinds_of(empty, ["a"])) == 0
    assert steps.count_repeats(empty).tolist() == sequences


def test_no_item_is_usually_first_in_its_step():
    starts = np.arange(4000) % 4 == 0
    items = np.arange(4000) % 4
    order = steps.neutral_order(starts, keys_of(list("abcd"))[items], np.arange(4000) // 4, {})
    assert (order // 4 == np.arange(4000) // 4).all() and len(set(order)) == 4000
    assert np.bincount(items[order][starts]) == pytest.approx(250, abs=50)


def test_each_type_and_role_is_a_kind_of_its_own():
    types = [f"type {number}" for number in range(MAX_TYPES)]
    bare = Events.from_lists([[0] * 2 * (MAX_TYPES + 1)], 1)
    typed = replace(bare, columns={TYPE: keys_of([*types, "new"]).repeat(2)})
    marked = replace(typed, columns={**typed.columns, IS_TARGET: np.arange(len(bare)) % 2 == 0})
    assert not kinds_of(bare, types).any() and kinds_of(typed, types)[-1] == 0
    assert {*kinds_of(typed, types), *kinds_of(marked, types)} == set(range(count_kinds(types)))
    assert (marks_of(bare), marks_of(marked)) == (set(), {TYPE, IS_TARGET})


@pytest.mark.parametrize(("n_targets", "evidence"), [(10, 0), (8, 0.5), (2, 0.25)])
def test_evidence_counts_no_more_than_the_targets(n_targets, evidence):
    weights = np.arange(10, dtype=np.float32)
    is_target = np.arange(10) < n_targets
    events = replace(Events.from_lists([[0] * 10], 1), columns={WEIGHT: weights, IS_TARGET: is_target})
    assert strengths(events).tolist() == (weights * np.where(is_target, 1, evidence)).tolist()
