"""What `inspect` shows: how a log was read, and what in it matters for modelling."""

import math
from typing import cast

import numpy as np

from datamodules.events import Events
from datamodules.layout import splitter_of
from datamodules.logs.log import Log
from datamodules.options import TIME, USER
from datamodules.tables.time_scales import SCALES
from datamodules.utils import disk
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from ranking.retrievers.config import TransitionsConfig
from ranking.retrievers.transitions import Transitions
from zoo.topk import Catalogue

ORDER_TEST_EVENTS = 2_000_000
"""The test of whether order matters samples about this many events, in whole sequences."""
ORDER_TEST_K = 10
EXAMPLE_LENGTH = 8


def audit(log: Log) -> dict[str, str]:
    """The lines that `inspect` prints, by label."""
    events = log.events
    return _reading(log) | _sizes(log) | _patterns(events) | _default_split(events) | {"order": _order(events)}


def successor_hits(fold: Fold, k: int) -> np.ndarray:
    """Whether each target is among the k commonest successors of its history's last item."""
    model = Transitions(cast(TransitionsConfig, load_spec("last_stop").config))
    model.catalogue = Catalogue.of(fold.visible, repeats=True)
    model.count(fold.visible)
    items, scores = model.top_k(fold.held_out.queries, k)
    is_target = items == fold.held_out.targets[:, None]
    is_successor = scores > model.floor  # the rest of a list is filled with popular items
    return (is_target & is_successor).any(axis=1)


def _reading(log: Log) -> dict[str, str]:
    """How the file was read."""
    events = log.events
    options = log.options
    roles = {"sequence": options.sequence, "item": options.item, "time": options.time, "user": options.user}
    sides = [f"{name} ({column.kind})" for name, column in events.schema.columns.items() if name != TIME]
    shown = {
        "data": f"{log.name}: {log.form}" if log.form else log.name,
        "columns": ", ".join(f"{role} = {name!r}" for role, name in roles.items() if name),
        "side columns": ", ".join(sides),
        "item content": ", ".join(f"{name} ({rows.shape[1]} wide)" for name, rows in events.content.items()),
        "times": _time_range(log),
        "example": _example(log),
        "notes": " ".join(log.notes),
    }
    return {label: text for label, text in shown.items() if text}


def _example(log: Log) -> str:
    """The start of the first sequence."""
    items = log.events.items[: log.events.offsets[1]]
    shown = list(log.vocabulary.ids[items[:EXAMPLE_LENGTH]])
    if len(items) > EXAMPLE_LENGTH:
        shown.append("...")
    return f"{log.sequence_ids[0]}: {', '.join(shown)}"


def _time_range(log: Log) -> str:
    events = log.events
    ends = np.array([events.times.min(), events.times.max()])
    if events.schema.clock == "date":
        first, last = np.datetime_as_string(ends.view("datetime64[ns]"), "s")
        return f"dates from {first} to {last}, in UTC"
    if events.schema.clock == "counter":
        unit = log.options.time_unit or "count"
        first, last = ends / SCALES[unit]
        return f"plain numbers from {first:,.10g} to {last:,.10g} (--time-unit {unit})"
    return "none: events are in the order of the file"


def _sizes(log: Log) -> dict[str, str]:
    events = log.events
    counts = np.sort(events.counts[events.counts > 0])[::-1]
    sizes = {"events": len(events), "sequences": events.n_sequences, "items": len(counts), "queries": len(log.queries)}
    if USER in events.traits:
        sizes["users"] = _count_distinct(events.traits[USER])
    unused = events.n_items - len(counts)
    if unused:
        sizes["items without events"] = unused
    top_percent = counts[: math.ceil(len(counts) / 100)]
    top_share = top_percent.sum() / len(events)
    return {label: f"{size:,}" for label, size in sizes.items()} | {
        "sequence length": f"{_spread(events.lengths)}; {np.mean(events.lengths == 1):.1%} have one event",
        "events per item": f"{_spread(counts)}; {np.mean(counts == 1):.1%} have one event",
        "popularity": f"the top 1% of items have {top_share:.1%} of the events",
    }


def _count_distinct(values: np.ndarray) -> int:
    ordered = disk.ordered(values)
    return 1 + int(np.count_nonzero(disk.piecewise(np.not_equal, ordered[1:], ordered[:-1])))


def _spread(values: np.ndarray) -> str:
    least, median, high, most = np.quantile(disk.copied(values), [0, 0.5, 0.9, 1], method="lower", overwrite_input=True)
    return f"min {least:,}, median {median:,}, mean {values.mean():,.1f}, 90th percentile {high:,}, max {most:,}"


def _patterns(events: Events) -> dict[str, str]:
    """How often items repeat, and how often neighbouring events share a time."""
    n_immediate = n_tied = 0
    for piece in events.pieces():
        has_previous = piece.positions[1:] > 0
        n_immediate += int(np.count_nonzero(has_previous & (np.diff(piece.items) == 0)))
        n_tied += int(np.count_nonzero(has_previous & (np.diff(piece.times) == 0)))
    immediate = n_immediate / len(events)
    anywhere = events.repeats().sum() / len(events)
    repeats = f"{anywhere:.1%} of events repeat an item of their sequence, {immediate:.1%} the one just before"
    if not events.timed:
        return {"repeats": repeats}
    n_neighbours = len(events) - int(np.count_nonzero(events.lengths))
    return {
        "ties": f"{n_tied / max(n_neighbours, 1):.1%} of neighbours share a time",
        "repeats": repeats,
    }


def _default_split(events: Events) -> dict[str, str]:
    """What `fit` would hold out, and whether it would recommend repeats."""
    splitter = splitter_of(events)
    name = splitter.default
    folds = splitter.folds(name)
    unseen = np.concatenate([fold.visible.counts[fold.held_out.targets] == 0 for fold in folds])
    share = folds[0].held_out.share
    sampled = f", of which {len(unseen):,} are scored" if share < 1 else ""
    return {
        "split": f"{name}, with {len(unseen) / share:,.0f} targets{sampled}",
        "unseen targets": f"{unseen.sum() / max(len(unseen), 1):.2%} are items that training never sees",
        "repeat policy": "allow" if splitter.allows_repeats(name) else "exclude",
    }


def _order(events: Events) -> str:
    """Tests whether order matters: compares one simple predictor on the real sequences and on shuffled ones."""
    if len(events) > ORDER_TEST_EVENTS:
        is_sampled = disk.piecewise(lambda keys: hash64(keys) % len(events) < ORDER_TEST_EVENTS, events.keys)
        events = events.take(np.flatnonzero(is_sampled))
    real = successor_hits(_order_test_fold(events), ORDER_TEST_K)
    shuffled = successor_hits(_order_test_fold(_shuffled(events)), ORDER_TEST_K)
    if not len(real):
        return "cannot be tested: too few sequences have two events"
    standard_error = np.sqrt((real.var() + shuffled.var()) / len(real))
    verdict = "carries signal" if real.mean() - shuffled.mean() > 3 * standard_error else "shows no clear signal"
    return (
        f"{verdict}: the {ORDER_TEST_K} commonest successors of the last item find {real.mean():.4f} of the targets, "
        f"and {shuffled.mean():.4f} once each sequence is shuffled"
    )


def _shuffled(events: Events) -> Events:
    """Each sequence in a random but reproducible order."""
    random_keys = hash64(np.repeat(events.keys, events.lengths), events.positions)
    rows = np.lexsort((random_keys, events.owners))
    return events.gather(slice(None), rows, events.lengths)


def _order_test_fold(events: Events) -> Fold:
    """Holds out each sequence's last event; or only some, if sequences are so short that no pairs would be left."""
    splitter = splitter_of(events)
    if np.median(events.lengths) > 3:
        return split_last(events, splitter.finished)
    return splitter.inner_fold("folds")
