"""Which column plays which part: the flags, or else the usual names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from datamodules.errors import UsageError
from datamodules.options import DataOptions

ROW_ORDER = "none"
"""The --time that keeps the order of the rows."""


def _spellings(plain: str, with_id: str) -> list[str]:
    """Words in `with_id` mean too many things to be taken alone."""
    return [word + ending for word in plain.split() for ending in ("id", "")] + [f"{w}id" for w in with_id.split()]


# Folded, and the likeliest first.
SESSIONS = _spellings("session utrip trip sequence", "seq traj trajectory journey visit")
USERS = _spellings("user customer visitor", "u client member shopper reviewer person account")
GOODS = _spellings("item product sku asin poi", "i")
"""Names for one and the same thing, where a table has several."""
WORKS = _spellings("", "article movie track song video book")
PLACES = _spellings("", "venue place location hotel")
CITIES = _spellings("city", "")
ITEMS = [*GOODS, *WORKS, *PLACES, *CITIES]
TRIP_WORDS = {"trip", "trips", "utrip", "tripid", "utripid", "traj", "trajid", "trajectory", "trajectoryid"}
MOMENTS = ["timestamp", "datetime", "eventtime", "eventtimestamp", "ts", "unixtime", "createdat", "starttime"]
DAYS = ["date", "eventdate", "checkin", "checkindate"]
COUNTERS = ["timeframe", "order", "step"]
USUAL = frozenset([*SESSIONS, *USERS, *ITEMS, *MOMENTS, *DAYS, *COUNTERS, "time"])

_TIME_LIKE = re.compile(
    r"(?i:time|date|epoch|^(year|month|week|day|hour|minute|second|position|seq)s?$|[_ ](at|ts)$)|[a-z]At$"
)


def normalised(name: object) -> str:
    """A name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def is_row_number(name: str) -> bool:
    return normalised(name) in ("", "index", "unnamed0")


def words_of(name: str) -> list[str]:
    """The words of `tripId`, `TRIP_ID` or `Trip ID`, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find(columns: Iterable[str], *names: str) -> str | None:
    """The column that goes by the first of these names that any does."""
    columns = list(columns)
    for name in names:
        found = [column for column in columns if column == name] or [
            c for c in columns if normalised(c) == normalised(name)
        ]
        if len(found) > 1:
            raise UsageError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def listed(columns: Iterable[str], limit: int = 30) -> str:
    names = [repr(column[:40]) for column in columns]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def need(columns: Iterable[str], name: str, purpose: str) -> str:
    column = find(columns, name)
    if column is None:
        raise UsageError(f"There is no column {name!r} ({purpose}). The columns are {listed(columns)}.")
    return column


def flagged(options: DataOptions) -> list[str]:
    """Every column that a flag names."""
    times = [options.time, *options.time.split(",")] if options.time and options.time != ROW_ORDER else []
    return [name for name in (options.sequence, options.item, options.user, *times) if name]


@dataclass(frozen=True)
class Roles:
    sequence: str
    item: str
    times: list[str]
    user: str | None

    @property
    def are_trips(self) -> bool:
        return _names_trips(self.sequence)

    @classmethod
    def of(cls, columns: Sequence[str], options: DataOptions) -> "Roles":
        def named(flag: str) -> str | None:
            name = getattr(options, flag)
            return need(columns, name, f"--{flag}") if name else None

        sequence, item, user = named("sequence"), named("item"), named("user")
        free = [column for column in columns if column not in (sequence, item, user)]
        if options.session_gap:
            sequence = user = user or sequence or find(free, *USERS, *SESSIONS)
        sequence = sequence or find(free, *SESSIONS) or user or find(free, *USERS)
        item = item or _usual_item([column for column in free if column != sequence], sequence)
        if sequence is None or item is None:
            flags = " and ".join(f"--{flag}" for flag, found in (("sequence", sequence), ("item", item)) if not found)
            raise UsageError(f"The columns are {listed(columns)}. Say which to use with {flags}.")
        if sequence == item:
            raise UsageError(f"The column {item!r} cannot be both the sequence and the item.")
        if options.time:
            return cls(sequence, item, [need(columns, name, "--time") for name in time_names(columns, options)], user)
        return cls(sequence, item, _usual_times([column for column in free if column not in (sequence, item)]), user)


def time_names(columns: Sequence[str], options: DataOptions) -> list[str]:
    if not options.time or options.time == ROW_ORDER:
        return []
    return [options.time] if find(columns, options.time) else options.time.split(",")


def _names_trips(name: str | None) -> bool:
    return not TRIP_WORDS.isdisjoint(words_of(name or ""))


def _usual_item(columns: Sequence[str], sequence: str | None) -> str | None:
    """A place is the item only where no product or work is, since it often just says where an event happened."""
    if goods := find(columns, *GOODS):
        vague = normalised(goods) in ("item", "product")  # as likely a label of the work as its id
        plausible = [goods, *_all_of(columns, WORKS if vague else [])]
    else:
        plausible = _all_of(columns, WORKS) or _all_of(columns, [*PLACES, "cityid"]) or _all_of(columns, CITIES)
    may_say_where = len(plausible) == 1 and normalised(plausible[0]) in ("placeid", "locationid", *CITIES)
    if may_say_where and not _names_trips(sequence):
        ids = [column for column in columns if words_of(column)[1:][-1:] == ["id"]]
        plausible += [column for column in ids if normalised(column) not in USUAL]
    if len(plausible) > 1:
        raise UsageError(
            f"Is {' or '.join(map(repr, plausible))} the item to predict? Pass --item {plausible[0]!r}, say."
        )
    return plausible[0] if plausible else None


def _all_of(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [column for name in names if (column := find(columns, name))]


def _usual_times(columns: Sequence[str]) -> list[str]:
    if moment := find(columns, *MOMENTS[:-1]):
        return [moment]
    if day := find(columns, *DAYS):
        finer = find(columns, "time", MOMENTS[-1], *COUNTERS)
        return [day, finer] if finer else [day]
    if alone := find(columns, "time", MOMENTS[-1], *COUNTERS):
        return [alone]
    if doubtful := [column for column in columns if _TIME_LIKE.search(column)]:
        raise UsageError(
            f"Does {' or '.join(map(repr, doubtful))} order the events? "
            f"Pass --time {doubtful[0]!r}, say, or --time {ROW_ORDER} to keep the order of the rows."
        )
    return []
