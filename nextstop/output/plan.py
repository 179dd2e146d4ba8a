"""What `fit` and `backtest` say before they start."""

from collections.abc import Iterator

import numpy as np

from datamodules.encoder import rare_limit, reverses
from datamodules.events import Events
from datamodules.logs.log import Log
from datamodules.validation.folds import Fold
from nextstop.engine.periods import Periods
from nextstop.engine.protocol import RunProtocol
from nextstop.specs import Spec
from zoo.config import ModelConfig
from zoo.networks.config import NetworkConfig


def plan_of(spec: Spec, log: Log, protocol: RunProtocol, folds: list[Fold]) -> Iterator[str]:
    """Lines on the data, and on what will be fitted and scored."""
    yield from _data_and_goal(log)
    yield from _cut(log, folds)
    yield (
        f"Plan: {spec.name}, split {protocol.split}: {_steps(folds)}. Choices go by {protocol.metric} on inner folds; "
        f"repeats are {'allowed' if protocol.repeats else 'excluded'}."
    )
    yield from trip_rules(spec.config, log.events)


def backtest_plan(names: list[str], log: Log, protocol: RunProtocol, periods: Periods, every: str) -> Iterator[str]:
    """Lines on the data, and on what will be replayed."""
    yield from log.notes
    yield from _data_and_goal(log)
    at_start = "The sequences that were there at a period's start and went on are asked for their next targets."
    seeded = "Each sequence that goes on in a period gives one seeded query."
    yield f"Cut: {log.time_text(periods.cut)}. {at_start if periods.asks_at_cut else seeded}"
    sample = "" if periods.share == 1 else f"a seeded {periods.share:.0%} of "
    yield (
        f"Plan: fit {', '.join(names)} before the cut, then answer and update every {every}: {sample}"
        f"{sum(periods.n_queries.values()):,} queries in {len(periods):,} periods; "
        f"repeats are {'allowed' if protocol.repeats else 'excluded'}."
    )


def _data_and_goal(log: Log) -> Iterator[str]:
    events = log.events
    yield f"Data: {log.name}: {len(events):,} events, {events.n_sequences:,} sequences, {events.n_items:,} items"
    yield from _outlying_times(events)
    yield goal_of(log)


def goal_of(log: Log) -> str:
    return f"Goal: {log.goal_text}; {log.goal_reason}."


def _cut(log: Log, folds: list[Fold]) -> Iterator[str]:
    for fold in folds:
        if fold.cut is not None:
            at_cut = "The sequences that were there by then and went on are asked for their next targets."
            seeded = "Each sequence that goes on after it gives one seeded query."
            yield f"Cut: {log.time_text(fold.cut)}. {at_cut if fold.asks_at_cut else seeded}"


def trip_rules(config: ModelConfig, events: Events) -> Iterator[str]:
    """Lines on which networks train on reversed sequences or drop rare items. Both suit trips, and harm other logs."""
    networks = list(_networks_in(config))
    reversing = {network.kind for network in networks if reverses(events, network)}
    if reversing:
        yield f"Reversed copies of the sequences are trained on too, by {_listed(reversing)} (option `reverse`)."
    kinds_by_limit: dict[int, set[str]] = {}
    for network in networks:
        limit = rare_limit(events, network)
        if limit:
            kinds_by_limit.setdefault(limit, set()).add(network.kind)
    for limit, kinds in sorted(kinds_by_limit.items()):
        n_rare = np.count_nonzero((events.counts > 0) & (events.counts <= limit))
        yield (
            f"Rare items, {n_rare:,} with up to {limit} events each, are never recommended by {_listed(kinds)} "
            "(option `rare`)."
        )


def _steps(folds: list[Fold]) -> str:
    n_queries = sum(len(fold.held_out) for fold in folds)
    if not folds:
        return "fit on all events, with nothing held out"
    share = folds[0].held_out.share
    scored = f"{n_queries:,}" if share == 1 else f"a seeded sample of {n_queries:,} of the {n_queries / share:,.0f}"
    if len(folds) > 1:
        return f"fit {len(folds)} folds, score {scored} held-out queries, save the mean of the fold models"
    return f"fit, score {scored} held-out queries, refit on all events"


def _outlying_times(events: Events) -> Iterator[str]:
    start, end = events.time_range
    count = sum(np.count_nonzero((piece.times < start) | (piece.times > end)) for piece in events.pieces())
    if count:
        yield f"Events with a stray time, beyond an unusual silence: {count:,}. They are kept, but move no time window."


def _networks_in(config: ModelConfig) -> Iterator[NetworkConfig]:
    if isinstance(config, NetworkConfig):
        yield config
    for part in config.parts().values():
        yield from _networks_in(part)


def _listed(kinds: set[str]) -> str:
    return ", ".join(sorted(kinds))
