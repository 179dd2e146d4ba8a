"""What `inspect` shows: how a log was read, and what in it matters for modelling."""

import math
from typing import cast

import numpy as np

from datamodules.events import Events
from datamodules.layout import splitter_of
from datamodules.logs.log import Log
from datamodules.options import TIME, USER
from datamodules.steps import previous_rows, step_ages, step_heads, step_sizes, step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import select
from datamodules.utils.hashing import hash64
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric, ranks_of
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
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
    return (
        _reading(log)
        | _sizes(log)
        | _patterns(events)
        | _goal(log)
        | _default_split(events)
        | {"order": _order(events)}
    )


def successor_hits(fold: Fold, k: int) -> np.ndarray:
    """For each query, the share of its targets among the k commonest successors of its history's last step."""
    model = Transitions(cast(TransitionsConfig, load_spec("last_stop").config))
    model.catalogue = Catalogue.of(fold.visible, repeats=True)
    model.count(fold.visible)
    items, scores = model.top_k(fold.held_out.queries, k)
    successors = np.where(scores > model.floor, items, NO_ITEM)  # the rest of a list is filled with popular items
    return Metric("recall", k).gains(ranks_of(successors, fold.held_out.targets))


def _reading(log: Log) -> dict[str, str]:
    """How the file was read."""
    events = log.events
    options = log.options
    roles = {
        "sequence": options.sequence,
        "item": options.item,
        "time": options.time,
        "user": options.user,
        "type": options.type,
        "weight": options.weight,
    }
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
    first, last = (log.time_text(int(end)) for end in (events.times.min(), events.times.max()))
    if events.schema.clock == "date":
        return f"dates from {first} to {last}, in UTC"
    if events.schema.clock == "counter":
        return f"plain numbers from {first} to {last} (--time-unit {log.options.time_unit or 'count'})"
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
    n_repeats = n_immediate = n_tied = 0
    for piece in events.pieces():
        has_previous = piece.positions[1:] > 0
        previous = previous_rows(piece)
        ages = step_ages(piece)
        n_repeats += int(np.count_nonzero(previous >= 0))
        n_immediate += int(np.count_nonzero((previous >= 0) & (ages[previous] == ages + 1)))
        n_tied += int(np.count_nonzero(has_previous & (np.diff(piece.times) == 0)))
    immediate = n_immediate / len(events)
    anywhere = n_repeats / len(events)
    repeats = f"{anywhere:.1%} of events repeat an item of their sequence, {immediate:.1%} one of the step before"
    if not events.timed:
        return {"repeats": repeats}
    n_neighbours = len(events) - int(np.count_nonzero(events.lengths))
    return {
        "ties": f"{n_tied / max(n_neighbours, 1):.1%} of neighbours share a time",
        "repeats": repeats,
    }


def _goal(log: Log) -> dict[str, str]:
    """What `fit` would predict, and why."""
    shown = {"goal": f"{log.goal_text}; {log.goal_reason}"}
    if log.events.goal.steps:
        shown["step size"] = _spread(select(step_sizes(log.events), step_starts(log.events)))
    return shown


def _default_split(events: Events) -> dict[str, str]:
    """What `fit` would hold out, and whether it would recommend repeats."""
    splitter = splitter_of(events)
    name = splitter.default
    folds = splitter.folds(name)
    unseen = np.concatenate([fold.visible.counts[fold.held_out.targets.values] == 0 for fold in folds])
    n_queries = sum(len(fold.held_out) for fold in folds)
    share = folds[0].held_out.share
    sampled = f", of which {n_queries:,} are scored" if share < 1 else ""
    return {
        "split": f"{name}, with {n_queries / share:,.0f} queries{sampled}",
        "unseen targets": f"{unseen.sum() / max(len(unseen), 1):.2%} are items that training never sees",
        "repeat policy": "allow" if splitter.allows_repeats(name) else "exclude",
    }


def _order(events: Events) -> str:
    """Tests whether order matters: compares one simple predictor on the real sequences and on shuffled ones."""
    if len(events) > ORDER_TEST_EVENTS:
        is_sampled = disk.piecewise(lambda keys: hash64(keys) % len(events) < ORDER_TEST_EVENTS, events.keys)
        events = events.take(np.flatnonzero(is_sampled))
    events = events.with_goal(window=None)  # shuffled steps have no times to make a window of
    real = successor_hits(_order_test_fold(events), ORDER_TEST_K)
    shuffled = successor_hits(_order_test_fold(_shuffled(events)), ORDER_TEST_K)
    if not len(real):
        return "cannot be tested: too few sequences have two steps"
    standard_error = np.sqrt((real.var() + shuffled.var()) / len(real))
    verdict = "carries signal" if real.mean() - shuffled.mean() > 3 * standard_error else "shows no clear signal"
    return (
        f"{verdict}: the {ORDER_TEST_K} commonest successors of the last step find {real.mean():.4f} of the targets, "
        f"and {shuffled.mean():.4f} once each sequence's steps are shuffled"
    )


def _shuffled(events: Events) -> Events:
    """Each sequence's steps, whole, in a random but reproducible order."""
    step_numbers = events.running_sums(step_starts(events)) - 1
    random_keys = hash64(np.repeat(events.keys, events.lengths), step_numbers)
    rows = np.lexsort((random_keys, events.owners))
    return events.gather(slice(None), rows, events.lengths)


def _order_test_fold(events: Events) -> Fold:
    """Holds out each sequence's last step; or only some, if sequences are so short that no pairs would be left."""
    splitter = splitter_of(events)
    if np.median(step_heads(events).lengths) > 3:
        return split_last(events, splitter.finished)
    return splitter.inner_fold("folds")
