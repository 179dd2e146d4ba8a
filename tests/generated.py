"""Synthetic logs for the tests of retrieval and ranking."""

from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules.events import Events, Schema
from datamodules.options import TIME, Column
from datamodules.utils.arrays import offsets_of

DAY = 5.5e-5
FIRST_DAY = 0.9837


def random_events(seed, n_sequences=40, n_items=25, longest=14, timed=True):
    """Uniform items with repeats, and times with ties."""
    random = np.random.default_rng(seed)
    lists = [random.integers(n_items - 1, size=random.integers(1, longest + 1)) for _ in range(n_sequences)]
    events = Events.from_lists(lists, n_items)
    if not timed:
        return events
    times = [random.integers(500) + np.cumsum(random.integers(60, size=len(items))) for items in lists]
    return replace(events, schema=Schema(n_items=n_items, clock="counter"), times=np.concatenate(times))


def ring_events(seed=0, n_sequences=600, n_items=200):
    """Each sequence moves on by one to three items around a ring, at times that queries know."""
    random = np.random.default_rng(seed)
    lengths = random.integers(3, 10, n_sequences)
    items = [(random.integers(n_items) + np.cumsum(random.integers(1, 4, size))) % n_items for size in lengths]
    times = [random.integers(10**5) + np.cumsum(random.integers(1, 3000, size)) for size in lengths]
    schema = Schema(n_items=n_items, clock="counter", columns={TIME: Column(kind="time", known=True)})
    return Events(
        schema,
        np.concatenate(items).astype(np.int32),
        np.concatenate(times),
        offsets_of(lengths),
        np.arange(n_sequences),
    )


def write_kdd_folder(folder, phases=range(10), n_users=440, n_items=300, vectors=True, seed=0):
    """The official tree: phases of four days, a day apart. A user keeps to a stretch of a ring of items.

    Returns the lines of all click files as one table, and the queries with their hidden answers.
    """
    random = np.random.default_rng(seed)
    users = np.repeat(np.arange(1, n_users + 1), 30)
    items = (random.integers(n_items, size=n_users + 1)[users] + random.integers(40, size=len(users))) % n_items
    clicks = pd.DataFrame({"user": users, "item": items, "time": FIRST_DAY + random.random(len(users)) * 13 * DAY})
    windows = {phase: clicks[(clicks["time"] - FIRST_DAY).between(phase * DAY, (phase + 4) * DAY)] for phase in phases}
    asked = pd.concat(
        own[own["user"] % 11 == phase].sort_values("time").groupby("user").tail(1).assign(phase=phase)
        for phase, own in windows.items()
    )
    lines = []
    for phase, own in windows.items():
        own = own[~pd.MultiIndex.from_frame(own[["user", "item"]]).isin(asked.set_index(["user", "item"]).index)]
        own, test = own.sample(frac=1, random_state=phase), folder / f"underexpose_test/underexpose_test_click-{phase}"
        _write(own[own["user"] % 11 != phase], folder / f"underexpose_train/underexpose_train_click-{phase}.csv")
        _write(own[own["user"] % 11 == phase], test / f"underexpose_test_click-{phase}.csv")
        _write(asked.loc[asked["phase"] == phase, ["user", "time"]], test / f"underexpose_test_qtime-{phase}.csv")
        lines.append(own.assign(phase=phase))
    if vectors:
        angles = 2 * np.pi * np.arange(n_items + 1)[:, None] / n_items
        text, image = 20 * np.cos(angles + np.arange(6)), random.normal(size=(n_items + 1, 4))
        described = [item for item in range(n_items + 1) if item % 13 != 5]
        rows = [f"{item},{text[item].tolist()},{image[item].tolist()}\n" for item in described]
        (folder / "underexpose_train/underexpose_item_feat.csv").write_text("".join(rows))
    return pd.concat(lines), asked


def _write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, header=False, index=False)
