"""What `Events` does in pieces, against the same on Python lists."""

from dataclasses import replace

import numpy as np
import pytest

from datamodules.events import Events
from datamodules.steps import count_repeats

pytestmark = pytest.mark.usefixtures("small_pieces")

RANDOM = np.random.default_rng(0)
LISTS = [RANDOM.integers(20, size=length).tolist() for length in [0, 300, *RANDOM.integers(9, size=400), 0]]


@pytest.fixture
def events():
    bare = Events.from_lists(LISTS, 20)
    schema = bare.schema.model_copy(update={"clock": "counter"})
    return replace(bare, schema=schema, times=bare.times**2, columns={"twice": 2 * bare.items})


def as_lists(events):
    np.testing.assert_array_equal(events.columns["twice"], 2 * events.items)
    return [part.tolist() for part in np.split(events.items, events.offsets[1:-1])]


def test_cuts(events):
    chosen = RANDOM.permutation(len(LISTS))[:250]
    assert as_lists(events.take(chosen)) == [LISTS[index] for index in chosen]
    assert as_lists(events.view(slice(5, 90))) == LISTS[5:90]
    assert as_lists(events.take(slice(None), events.lengths // 2)) == [own[: len(own) // 2] for own in LISTS]
    assert as_lists(events.where(events.items > 7)) == [[item for item in own if item > 7] for own in LISTS]
    assert as_lists(events.newest(3)) == [own[-3:] for own in LISTS]
    assert as_lists(events.reversed()) == [own[::-1] for own in LISTS]


def test_numbers(events):
    assert events.owners.tolist() == [index for index, own in enumerate(LISTS) for _ in own]
    assert events.positions.tolist() == [place for own in LISTS for place in range(len(own))]
    assert events.ages.tolist() == [age for own in LISTS for age in reversed(range(len(own)))]
    assert count_repeats(events).tolist() == [len(own) - len(set(own)) for own in LISTS]
    assert events.counts.tolist() == [sum(own.count(item) for own in LISTS) for item in range(20)]
    gaps = [2 * place - 1 for own in LISTS for place in range(1, len(own))]
    assert events.time_scale(None, 2) == 2 * np.median(gaps)


def test_saved_events_are_mapped(events, tmp_path):
    events.save(tmp_path / "events")
    loaded = Events.load(tmp_path / "events")
    assert loaded.fingerprint == events.fingerprint and not loaded.items.flags.owndata
