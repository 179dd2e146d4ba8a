from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd

from datamodules.events import Events
from datamodules.reading import read_log
from datamodules.validation.splits import split_last
from nextstop.commands.inspect import audit, successor_hits


def test_the_figures_of_a_small_log():
    frame = pd.DataFrame({"user": list("uuuuuvv"), "item": list("abaacaz"), "time": [1, 1, 2, 3, 3, 1, 2]})
    shown = audit(read_log(frame))
    assert (shown["events"], shown["sequences"], shown["items"]) == ("7", "2", "4")
    assert shown["ties"].startswith("40.0%")
    assert shown["repeats"].startswith("28.6%")
    assert shown["unseen targets"].startswith("66.67%")  # of u's last step, a and c, and of v's z, only a was seen
    assert (shown["split"], shown["repeat policy"]) == ("last, with 2 queries", "exclude")  # one sequence has no say


def test_order_carries_signal_only_where_there_is_some():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"user": np.arange(6000) // 6, "item": random.integers(0, 300, 6000)})
    assert audit(read_log(frame))["order"].startswith("shows no clear signal")
    walks = frame.assign(item=np.cumsum(random.integers(1, 8, 6000)) % 300)
    assert audit(read_log(walks))["order"].startswith("carries signal")


def test_a_log_of_one_event():
    assert audit(read_log(pd.DataFrame({"user": [1], "item": [1], "time": ["2024-01-01"]})))["events"] == "1"


def test_successor_hits_against_plain_counting():
    lists = np.random.default_rng(0).integers(0, 12, (200, 4)).tolist()
    pairs = Counter(pair for items in lists for pair in pairwise(items[:3]))
    counts = Counter(item for items in lists for item in items[:3])

    def best(last):
        return sorted((b for a, b in pairs if a == last), key=lambda b: (-pairs[last, b], -counts[b], b))[:3]

    hits = successor_hits(split_last(Events.from_lists(lists, 12)), 3)
    assert hits.tolist() == [items[3] in best(items[2]) for items in lists]
