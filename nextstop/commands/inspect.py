"""What `inspect` shows: how a log was read, and what in it matters for modelling."""

from typing import cast

import numpy as np

from datamodules.events import Events, Fold
from datamodules.layout import splitter_of
from datamodules.logs.log import Log
from datamodules.options import TIME, USER
from datamodules.tables.times import SCALES
from datamodules.utils.hashing import hash64
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from ranking.retrievers.config import TransitionsConfig
from ranking.retrievers.transitions import Transitions
from zoo.topk import Catalogue

PROBE_EVENTS = 2_000_000
"""The test of order uses about so many events, in whole sequences."""
PROBE_K = 10


def audit(log: Log) -> dict[str, str]:
    events = log.events
    return _reading(log) | _sizes(log) | _patterns(events) | _plan(events) | {"order": _order(events)}


def successor_hits(fold: Fold, k: int) -> np.ndarray:
    """Whether each target is among the k commonest successors of its history's last item."""
    model = Transitions(cast(TransitionsConfig, load_spec("last_stop").config))
    model.catalogue = Catalogue.of(fold.visible, repeats=True)
    model.count(fold.visible)
    items, scores = model.top_k(fold.held_out.queries, k)
    return ((items == fold.held_out.targets[:, None]) & (scores > model.floor)).any(axis=1)


def _reading(log: Log) -> dict[str, str]:
    events, options = log.events, log.options
    roles = {"sequence": options.sequence, "item": options.item, "time": options.time, "user": options.user}
    sides = [f"{name} ({column.kind})" for name, column in events.schema.columns.items() if name != TIME]
    start = log.vocabulary.ids[events.items[: min(events.offsets[1], 8)]]
    shown = {
        "data": f"{log.name}: {log.form}" if log.form else log.name,
        "columns": ", ".join(f"{role} = {name!r}" for role, name in roles.items() if name),
        "side columns": ", ".join(sides),
        "item content": ", ".join(f"{name} ({rows.shape[1]} wide)" for name, rows in events.content.items()),
        "times": _span(log),
        "example": f"{log.sequence_ids[0]}: {', '.join(start)}{', ...' if events.offsets[1] > len(start) else ''}",
        "notes": " ".join(log.notes),
    }
    return {label: text for label, text in shown.items() if text}


def _span(log: Log) -> str:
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
        sizes["users"] = len(np.unique(events.traits[USER]))
    if unused := events.n_items - len(counts):
        sizes["items without events"] = unused
    head = counts[: -(-len(counts) // 100)].sum() / len(events)
    return {label: f"{size:,}" for label, size in sizes.items()} | {
        "sequence length": f"{_spread(events.lengths)}; {np.mean(events.lengths == 1):.1%} have one event",
        "events per item": f"{_spread(counts)}; {np.mean(counts == 1):.1%} have one event",
        "popularity": f"the top 1% of items have {head:.1%} of the events",
    }


def _spread(values: np.ndarray) -> str:
    least, median, high, most = np.quantile(values, [0, 0.5, 0.9, 1], method="lower")
    return f"min {least:,}, median {median:,}, mean {values.mean():,.1f}, 90th percentile {high:,}, max {most:,}"


def _patterns(events: Events) -> dict[str, str]:
    follows = events.positions[1:] > 0
    again = np.count_nonzero(follows & (np.diff(events.items) == 0)) / len(events)
    ever = events.repeats().sum() / len(events)
    repeats = f"{ever:.1%} of events repeat an item of their sequence, {again:.1%} the one just before"
    if not events.timed:
        return {"repeats": repeats}
    tied = follows & (np.diff(events.times) == 0)
    return {
        "ties": f"{tied.sum() / max(follows.sum(), 1):.1%} of neighbours share a time",
        "repeats": repeats,
    }


def _plan(events: Events) -> dict[str, str]:
    splitter = splitter_of(events)
    name = splitter.default
    folds = splitter.folds(name)
    unseen = np.concatenate([fold.visible.counts[fold.held_out.targets] == 0 for fold in folds])
    return {
        "split": f"{name}, with {len(unseen):,} targets",
        "unseen targets": f"{unseen.sum() / max(len(unseen), 1):.2%} are items that training never sees",
        "repeat policy": "allow" if splitter.allows_repeats(name) else "exclude",
    }


def _order(events: Events) -> str:
    """Compares one simple predictor on the sequences as they are and shuffled."""
    if len(events) > PROBE_EVENTS:
        events = events.take(np.flatnonzero(hash64(events.keys) % len(events) < PROBE_EVENTS))
    rows = np.lexsort((hash64(np.repeat(events.keys, events.lengths), events.positions), events.owners))
    shuffled = events.gather(slice(None), rows, events.lengths)
    real, chance = (successor_hits(_probe(version), PROBE_K) for version in (events, shuffled))
    if not len(real):
        return "cannot be tested: too few sequences have two events"
    error = np.sqrt((real.var() + chance.var()) / len(real))
    verdict = "carries signal" if real.mean() - chance.mean() > 3 * error else "shows no clear signal"
    return (
        f"{verdict}: the {PROBE_K} commonest successors of the last item find {real.mean():.4f} of the targets, "
        f"and {chance.mean():.4f} once each sequence is shuffled"
    )


def _probe(events: Events) -> Fold:
    """Hiding the end of every short sequence would leave no pairs to count."""
    splitter = splitter_of(events)
    return split_last(events, splitter.finished) if np.median(events.lengths) > 3 else splitter.inner_fold("folds")
