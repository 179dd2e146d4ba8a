from dataclasses import replace

import numpy as np
import pytest

from datamodules.event_files import read_events, write_events
from datamodules.events import UNDATED, Events
from datamodules.reading import read_log
from tests.support import clicks


def with_every_kind_of_array():
    events = read_log(clicks(200)).events
    events = events.where(events.owners % 7 != 3)  # which leaves some sequences empty
    random = np.random.default_rng(0)
    columns = {
        "colour.of it": random.integers(-(2**63), 2**63 - 1, 3)[events.items % 3],
        "price": np.where(events.items % 5, random.random(len(events)), np.nan).astype(np.float32),
        "vector": random.random((len(events), 3), np.float32),
        "bought": events.items % 2 == 0,
        "type": (events.items % 4).astype(np.int8),
    }
    content = {"text": random.random((events.n_items, 4), np.float32)}
    dates = np.where(np.arange(events.n_items) % 2, UNDATED, 5)
    return replace(events, columns=columns, traits={"user": events.keys // 3}, content=content, available_from=dates)


LOGS = {
    "every kind of array": with_every_kind_of_array,
    "no times": lambda: Events.from_lists([[0], [], [2]], 3),
    "no events": lambda: Events.from_lists([], 3),
    "centuries apart": lambda: replace(Events.from_lists([[0, 1]], 2), times=np.array([-(2**63) + 1, 2**63 - 2])),
}


@pytest.mark.parametrize("name", LOGS)
def test_events_come_back_as_they_were(name, small_pieces, tmp_path):
    events = LOGS[name]()
    write_events(events, tmp_path / "log")
    found = read_events(tmp_path / "log")
    assert found.fingerprint == events.fingerprint
    assert all(found.arrays()[name].dtype == values.dtype for name, values in events.arrays().items())


def test_the_files_are_far_smaller_than_the_arrays(tmp_path):
    events = read_log(clicks(3000)).events
    write_events(events, tmp_path / "log")
    size = sum(path.stat().st_size for path in (tmp_path / "log").iterdir())
    assert size < 0.4 * sum(values.nbytes for values in events.arrays().values())
