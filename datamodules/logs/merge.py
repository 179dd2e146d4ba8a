"""Adding new events to a stored log, so that it equals the log that is read from all the files at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from datamodules.clock import plausible_dates, usual_dates
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.logs.goals import EVENT
from datamodules.logs.log import MAX_SEQUENCE_LENGTH, Log
from datamodules.options import TIE_BREAKER, TYPE, USER
from datamodules.steps import neutral_order, step_starts
from datamodules.tables.time_scales import Times, read_duration
from datamodules.utils import disk
from datamodules.utils.arrays import ABSENT, offsets_of, positions_in, spans
from datamodules.utils.hashing import hash64, keys_of

IS_NEW = "<new>"
"""A column that the events carry while they are merged."""
CLOCKS = {"date": "dates", "counter": "plain numbers for times", "none": "no times"}


class Merged(NamedTuple):
    """A log with new events in it."""

    events: Events
    is_new: np.ndarray
    """Mask of the events that were not there before."""
    notes: list[str]


def merge(stored: Events, sent: Log) -> Merged:
    """The stored events with those `sent`, whose vocabulary extends theirs. What is sent again counts once."""
    old, new = _alike(stored, sent.events)
    notes = _on_new_types(stored, sent.events)
    if not old.timed:
        new = _continuations(old, new)
    events = _union_of_trips(old, new, sent) if sent.options.session_gap else _union(old, new)
    n_known = len(sent.events) + len(stored) - len(events)
    if n_known:
        notes.append(f"{n_known:,} of the {len(sent.events):,} events are in the run already, and count once.")
    events = _without_strays(events, notes)
    if events.timed and sent.options.predict != EVENT:
        events = _in_steps(events, keys_of(sent.vocabulary.ids))
    events = events.newest(MAX_SEQUENCE_LENGTH)
    if not events.timed:
        events = replace(events, times=events.positions)
    with_items = replace(events, content=stored.content, available_from=stored.available_from)
    return Merged(with_items.without_columns([IS_NEW]), events.columns[IS_NEW], notes)


def joined(old: Events, new: Events, item_keys: np.ndarray | None = None) -> tuple[Events, np.ndarray]:
    """Some timed sequences with more events, and the mask of those. With `item_keys`, tied events become steps."""
    old, new = _alike(old, new)
    events = _union(old, new) if len(old) and len(new) else max(old, new, key=len)
    if item_keys is not None:
        events = _in_steps(events, item_keys)
    events = events.newest(MAX_SEQUENCE_LENGTH)
    return events.without_columns([IS_NEW]), events.columns[IS_NEW]


def _alike(old: Events, new: Events) -> tuple[Events, Events]:
    """Both with one schema and the same columns, and marked as old or new."""
    if old.schema.clock != new.schema.clock:
        raise UsageError(f"The run's log has {CLOCKS[old.schema.clock]}, and this one {CLOCKS[new.schema.clock]}.")
    if (old.goal.window, old.goal.target) != (new.goal.window, new.goal.target):
        raise UsageError("An update cannot change --predict or --target. Fit a new run for that.")
    if old.columns.keys() - new.columns.keys() - {TIE_BREAKER} or old.traits.keys() - new.traits.keys():
        raise UsageError("The new events lack the types, weights or users that the run's log has.")
    schema = old.schema.model_copy(update={"n_items": new.n_items})
    names = list(old.columns.keys() | (new.columns.keys() & {TIE_BREAKER}))

    def marked(events: Events, is_new: bool) -> Events:
        columns = dict(events.columns)
        if TIE_BREAKER in names and TIE_BREAKER not in columns:  # such a log has no steps of several events
            columns[TIE_BREAKER] = hash64(events.positions)
        columns = {name: columns[name] for name in sorted(names)} | {IS_NEW: disk.full(len(events), is_new, bool)}
        return replace(
            events, schema=schema, columns=columns, traits={name: events.traits[name] for name in old.traits}
        )

    return marked(old, False), marked(new, True)


def _on_new_types(old: Events, new: Events) -> list[str]:
    unknown = sorted(set(new.schema.types) - set(old.schema.types)) if old.schema.types else []
    if not unknown:
        return []
    return [f"The run does not know the type {unknown[0][:40]!r}. Until a new fit, such events count as untyped."]


def _continuations(old: Events, new: Events) -> Events:
    """Without times: the events that go on from the stored ones, with their positions in the whole sequences.

    The file as a whole tells whether it holds continuations, whole sequences, or what was added last time.
    """
    places = positions_in(old.keys, new.keys)
    is_known = places != ABSENT
    stored = old.take(places, np.where(is_known, old.lengths[places], 0))
    overlaps = np.minimum(stored.lengths, new.lengths)
    heads = _hashes(new.take(slice(None), overlaps))
    begins_alike = heads == _hashes(stored.take(slice(None), overlaps))
    ends_stored = heads == _hashes(stored.where(stored.ages < overlaps[stored.owners]))
    if (ends_stored & (overlaps == new.lengths)).all():
        n_known = new.lengths
    else:
        n_known = overlaps if 2 * begins_alike[is_known].sum() > is_known.sum() else np.zeros_like(overlaps)
    rest = new.where(new.positions >= n_known[new.owners])
    return replace(rest, times=rest.positions + stored.lengths[rest.owners])


def _hashes(events: Events) -> np.ndarray:
    """A hash of each sequence's items in their order."""
    sums = offsets_of(hash64(events.items, events.positions))  # overflows, which is fine here
    return np.diff(sums[events.offsets])


def _union(old: Events, new: Events) -> Events:
    """The sequences with one key joined, in the order of time. Both must be sorted by key."""
    filled = [part for part in (old, new) if len(part)]
    starts = [part.keys[piece.start] for part in filled for piece in disk.whole_sequences(part.offsets)]
    later_starts = np.unique(starts)[1:]
    bounds = [[0, *part.keys.searchsorted(later_starts), part.n_sequences] for part in (old, new)]
    pieces = zip(pairwise(bounds[0]), pairwise(bounds[1]), strict=True)
    return Events.join(_union_of_piece(old.view(slice(*ours)), new.view(slice(*theirs))) for ours, theirs in pieces)


def _union_of_piece(old: Events, new: Events) -> Events:
    both = Events.join([old, new])
    owners = both.owners
    keys = both.keys[owners]
    moments = hash64(hash64(keys), both.times)
    steps = hash64(moments, both.columns.get(TIE_BREAKER, 0))
    identities = hash64(hash64(moments, both.items), both.columns.get(TYPE, 0))
    rows = np.flatnonzero(~_are_copies(identities, len(old)))
    step_numbers, _ = pd.factorize(steps[rows])  # in the order in which they come
    rows = rows[np.lexsort((step_numbers, both.times[rows], keys[rows]))]
    _, first_rows, lengths = np.unique(keys[rows], return_index=True, return_counts=True)
    return both.gather(owners[rows[first_rows]], rows, lengths)


def _are_copies(identities: np.ndarray, n_old: int) -> np.ndarray:
    """Mask of the new events that an old one stands for. Of three alike that are sent, two stored leave one."""
    is_new = np.arange(len(identities)) >= n_old
    involved = np.flatnonzero(pd.Index(identities).isin(identities[n_old:]))
    numbers = pd.Series(involved).groupby([identities[involved], is_new[involved]]).cumcount().to_numpy()
    copies = np.zeros(len(identities), bool)
    copies[involved] = pd.Index(hash64(identities[involved], numbers)).duplicated()
    return copies


def _union_of_trips(old: Events, new: Events, sent: Log) -> Events:
    """Trips are numbered within a file, so the users who have new events are cut into trips anew."""
    times = Times(new.times, new.schema.clock, sent.options.time_unit)
    longest_pause = read_duration("--session-gap", str(sent.options.session_gap), times)
    trip_users = pd.Series(sent.sequence_ids).str.rpartition("_")[0].to_numpy(object)
    users = pd.unique(trip_users)
    users = users[np.argsort(keys_of(users))]
    stored_trips, stored_users = map(np.concatenate, zip(*_stored_trips(old, users), strict=True))
    by_user = _union(_with_keys(old.take(stored_trips), keys_of(stored_users)), _with_keys(new, keys_of(trip_users)))

    opens_trip = (by_user.positions == 0) | (np.diff(by_user.times, prepend=0) > longest_pause)
    first_rows = np.flatnonzero(opens_trip)
    owners = by_user.owners[first_rows]
    trips = by_user.gather(owners, slice(None), np.diff(first_rows, append=len(by_user)))
    trips_each = by_user.count_each(opens_trip)
    keys = _trip_keys(users[owners], spans(np.ones_like(trips_each), trips_each))
    is_untouched = np.ones(old.n_sequences, bool)
    is_untouched[stored_trips] = False
    return _union(old.take(disk.rows_where(is_untouched)), _with_keys(trips, keys))


def _stored_trips(old: Events, users: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of the users' first trips, then those of their second ones and so on, each with those users."""
    for number in count(1):
        places = positions_in(old.keys, _trip_keys(users, [number] * len(users)))
        users = users[places != ABSENT]
        yield places[places != ABSENT], users
        if not len(users):
            return


def _trip_keys(users: np.ndarray, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    return keys_of([f"{user}_{number}" for user, number in zip(users, numbers, strict=True)])


def _with_keys(events: Events, keys: np.ndarray) -> Events:
    """The sequences under other keys, and sorted by them."""
    return replace(events, keys=keys).take(np.argsort(keys, kind="stable"))


def _without_strays(events: Events, notes: list[str]) -> Events:
    """Drops the new events whose dates lie far from all the others, as a fit would.

    If that is most of them, the log went on after a pause, and only impossible dates are dropped.
    """
    if events.schema.clock != "date":
        return events
    is_new = events.columns[IS_NEW]

    def strays_by(dates: Callable[[Iterable[np.ndarray]], tuple[int, int]]) -> np.ndarray:
        oldest, newest = dates(events.times[piece] for piece in disk.pieces(len(events)))
        return disk.piecewise(lambda times, new: new & ((times < oldest) | (times > newest)), events.times, is_new)

    strays = strays_by(usual_dates)
    if 2 * strays.sum() > is_new.sum():
        strays = strays_by(plausible_dates)
    kept = events.where(disk.piecewise(np.logical_not, strays))
    if kept is events:
        return events
    notes.append(f"New events with a stray time, far from the run's: {len(events) - len(kept):,}. They are dropped.")
    return kept.take(disk.rows_where(kept.lengths))


def _in_steps(events: Events, item_keys: np.ndarray) -> Events:
    """If any events share a time they are steps, each in the order that reading would give it."""
    goal = events.goal.model_copy(update={"steps": True})
    in_steps = replace(events, schema=events.schema.model_copy(update={"goal": goal}))
    if not events.goal.steps and step_starts(in_steps).all():
        return events

    def ordered(piece: Events) -> Events:
        columns = {name: values for name, values in piece.columns.items() if name not in (IS_NEW, TIE_BREAKER)}
        if USER in piece.traits:
            columns[USER] = piece.traits[USER][piece.owners]
        rows = neutral_order(step_starts(piece), item_keys[piece.items], piece.times, columns)
        return piece.gather(slice(None), rows, piece.lengths)

    return Events.join(map(ordered, in_steps.pieces()))
