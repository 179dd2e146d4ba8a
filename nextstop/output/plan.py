"""What `fit` says before it starts."""

from collections.abc import Iterator

import numpy as np

from datamodules.encoder import rare_limit, reverses
from datamodules.events import Events, Fold
from datamodules.logs.log import Log
from nextstop.engine.protocol import RunProtocol
from nextstop.specs import Spec
from zoo.config import ModelConfig
from zoo.networks.config import NetworkConfig


def plan_of(spec: Spec, log: Log, protocol: RunProtocol, folds: list[Fold]) -> Iterator[str]:
    events = log.events
    yield f"Data: {log.name}: {len(events):,} events, {events.n_sequences:,} sequences, {events.n_items:,} items"
    yield from _outlying_times(events)
    yield (
        f"Plan: {spec.name}, split {protocol.split}: {_steps(folds)}. Choices go by {protocol.metric} on inner folds; "
        f"repeats are {'allowed' if protocol.repeats else 'excluded'}."
    )
    yield from trip_rules(spec.config, events)


def trip_rules(config: ModelConfig, events: Events) -> Iterator[str]:
    """Reversal and the cut of rare items, wherever they are on: both suit trips, and harm other logs."""
    networks = list(_networks_in(config))
    if reversing := {network.kind for network in networks if reverses(events, network)}:
        yield f"Reversed copies of the sequences are trained on too, by {_listed(reversing)} (option `reverse`)."
    limits = {(rare_limit(events, network), network.kind) for network in networks}
    for limit in sorted({limit for limit, _ in limits if limit}):
        kinds = {kind for own_limit, kind in limits if own_limit == limit}
        n_rare = np.count_nonzero((events.counts > 0) & (events.counts <= limit))
        yield (
            f"Rare items, {n_rare:,} with up to {limit} events each, are never recommended by {_listed(kinds)} "
            "(option `rare`)."
        )


def _steps(folds: list[Fold]) -> str:
    n_queries = sum(len(fold.held_out) for fold in folds)
    if not folds:
        return "fit on all events, with nothing held out"
    if len(folds) > 1:
        return f"fit {len(folds)} folds, score {n_queries:,} held-out queries, save the mean of the fold models"
    return f"fit, score {n_queries:,} held-out queries, refit on all events"


def _outlying_times(events: Events) -> Iterator[str]:
    start, end = events.time_range
    if count := np.count_nonzero((events.times < start) | (events.times > end)):
        yield f"Events with a stray time, beyond an unusual silence: {count:,}. They are kept, but move no time window."


def _networks_in(config: ModelConfig) -> Iterator[NetworkConfig]:
    if isinstance(config, NetworkConfig):
        yield config
    for part in config.parts().values():
        yield from _networks_in(part)


def _listed(kinds: set[str]) -> str:
    return ", ".join(sorted(kinds))
