"""Which column is the sequence, the item, the time and the user: by the flags, or else by the usual names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from datamodules.errors import UsageError
from datamodules.options import DataOptions

NO_COLUMN = "none"
"""The --time that keeps the order of the rows, and the --type that tells no events apart."""


def _spellings(plain: str, with_id: str) -> list[str]:
    """Each word of `plain` with and without "id". Those of `with_id` are too vague alone, so they always get it."""
    names = [word + ending for word in plain.split() for ending in ("id", "")]
    return names + [f"{word}id" for word in with_id.split()]


# The usual names, as `normalised` spells them, and the likeliest first.
SESSIONS = _spellings("session utrip trip sequence", "seq traj trajectory journey visit")
USERS = _spellings("user customer visitor", "u client member shopper reviewer person account userpseudo anonymous")
ITEM_LISTS = ["itemidlist", "itemlist", "itemids", "productidlist", "productids"]
GOODS = [*_spellings("item product sku parentasin asin poi", "i"), *ITEM_LISTS]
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

_TYPE = re.compile(r":(token|float)(_seq)?$")
"""How RecBole's headers end."""
_TIME_LIKE = re.compile(
    r"(?i:time|date|epoch|^(year|month|week|day|hour|minute|second|position|seq)s?$"
    r"|[_ ](at|ts|order)$|^order_?number$)|[a-z]At$"
)


def normalised(name: object) -> str:
    """A name without its case, spaces, punctuation and type."""
    return re.sub(r"[\W_]+", "", _TYPE.sub("", str(name))).casefold()


def is_row_number(name: str) -> bool:
    """Whether this is the name that an exported index gets."""
    return normalised(name) in ("", "index", "unnamed0")


def words_of(name: str) -> list[str]:
    """The words of `tripId`, `TRIP_ID` or `Trip ID`, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _TYPE.sub("", name)).casefold())


def find(columns: Iterable[str], *names: str) -> str | None:
    """The column with the first of these names that any column has. An exact match beats a normalised one."""
    columns = list(columns)
    for name in names:
        found = [column for column in columns if column == name]
        if not found:
            found = [column for column in columns if normalised(column) == normalised(name)]
        if len(found) > 1:
            raise UsageError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        if found:
            return found[0]
    return None


def listed(columns: Iterable[str], limit: int = 30) -> str:
    """The first `limit` names in quotes, for a message."""
    names = [repr(column[:40]) for column in columns]
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def need(columns: Iterable[str], name: str, purpose: str) -> str:
    """Like `find`, but a missing column is an error that says what it is needed for."""
    column = find(columns, name)
    if column is None:
        raise UsageError(f"There is no column {name!r} ({purpose}). The columns are {listed(columns)}.")
    return column


def flagged(options: DataOptions) -> list[str]:
    """Every column that a flag names."""
    time = None if options.time == NO_COLUMN else options.time
    joined = [name for names in (options.sequence, time) if names for name in names.split(",")]
    kind = None if options.type == NO_COLUMN else options.type
    return [name for name in (*joined, options.item, options.user, kind, options.weight) if name]


@dataclass(frozen=True)
class Roles:
    """The names of the columns that give an event's sequence, item, time and user."""

    sequence: list[str]
    """Several are joined into one id."""
    item: str
    times: list[str]
    user: str | None

    @property
    def are_trips(self) -> bool:
        return _names_trips(self.sequence[-1])

    @property
    def are_people(self) -> bool:
        """Whether a sequence is all that one person did."""
        return self.sequence == [self.user] or normalised(self.sequence[-1]) in USERS

    @property
    def ids(self) -> list[str]:
        return [*self.sequence, self.item, *([self.user] if self.user else [])]

    @property
    def names(self) -> list[str]:
        return [*self.ids, *self.times]

    @classmethod
    def of(cls, columns: Sequence[str], options: DataOptions) -> "Roles":
        """Takes the columns that the flags name, and guesses the others from their names."""
        sequence = [need(columns, name, "--sequence") for name in names_in(options.sequence, columns)]
        item = need(columns, options.item, "--item") if options.item else None
        user = need(columns, options.user, "--user") if options.user else None
        free = [column for column in columns if column not in (*sequence, item, user)]
        if options.session_gap and (user or len(sequence) < 2):
            user = user or next(iter(sequence), None) or find(free, *USERS, *SESSIONS)
            sequence = [user] if user else []
        if not sequence:
            guess = find(free, *SESSIONS) or user or find(free, *USERS)
            sequence = [guess] if guess else []
        item = item or _usual_item([column for column in free if column not in sequence], " ".join(sequence))
        if not sequence or item is None:
            flags = " and ".join(f"--{flag}" for flag, found in (("sequence", sequence), ("item", item)) if not found)
            raise UsageError(f"The columns are {listed(columns)}. Say which to use with {flags}.")
        if item in sequence:
            raise UsageError(f"The column {item!r} cannot be both the sequence and the item.")
        if options.time:
            times = [need(columns, name, "--time") for name in time_names(columns, options)]
        else:
            times = _usual_times([column for column in free if column not in (*sequence, item)])
        return cls(sequence, item, times, user)


def names_in(flag: str | None, columns: Sequence[str]) -> list[str]:
    """The columns that a flag's value names. It is split at commas, unless a column has that whole name."""
    if not flag:
        return []
    return [flag] if "," not in flag or flag in columns else flag.split(",")


def time_names(columns: Sequence[str], options: DataOptions) -> list[str]:
    return [] if options.time == NO_COLUMN else names_in(options.time, columns)


def which_time(doubtful: Sequence[str]) -> UsageError:
    """The error that asks whether one of these columns is the time."""
    return UsageError(
        f"Does {' or '.join(map(repr, doubtful))} order the events? "
        f"Pass --time {doubtful[0]!r}, say, or --time {NO_COLUMN} to keep the order of the rows."
    )


def _names_trips(name: str | None) -> bool:
    return not TRIP_WORDS.isdisjoint(words_of(name or ""))


def _usual_item(columns: Sequence[str], sequence: str | None) -> str | None:
    """Guesses the item column. A place counts only without a product or work, as it often just locates an event."""
    goods = find(columns, *GOODS)
    if goods:
        vague = normalised(goods) in ("item", "product")  # as likely a label of the work as its id
        plausible = [goods, *_all_of(columns, WORKS if vague else [])]
    else:
        plausible = _all_of(columns, WORKS) or _all_of(columns, [*PLACES, "cityid"]) or _all_of(columns, CITIES)
    may_say_where = len(plausible) == 1 and normalised(plausible[0]) in ("placeid", "locationid", *CITIES)
    if may_say_where and not _names_trips(sequence):
        plausible += [column for column in columns if names_id(column) and normalised(column) not in (*USUAL, "id")]
    if len(plausible) > 1:
        raise UsageError(
            f"Is {' or '.join(map(repr, plausible))} the item to predict? Pass --item {plausible[0]!r}, say."
        )
    return plausible[0] if plausible else None


def names_id(name: str) -> bool:
    """Whether a column of this name holds ids."""
    words = words_of(name)
    return (
        words[-1:] == ["id"] or normalised(name).endswith("userid") or normalised(name) in (*SESSIONS, *USERS, *GOODS)
    )


def _all_of(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """Every column that has one of these names, in the order of the names."""
    found = [find(columns, name) for name in names]
    return [column for column in found if column]


def _usual_times(columns: Sequence[str]) -> list[str]:
    """Guesses the columns that order the events: a timestamp, or else a day, something finer, or both."""
    *timestamps, start_time = MOMENTS  # a start time may be only a time of day
    timestamp = find(columns, *timestamps)
    if timestamp:
        return [timestamp]
    day = find(columns, *DAYS)
    finer = find(columns, "time", start_time, *COUNTERS)
    if day or finer:
        return [column for column in (day, finer) if column]
    doubtful = [column for column in columns if _TIME_LIKE.search(column)]
    if doubtful:
        raise which_time(sorted(doubtful, key=lambda name: not re.search("(?i)stamp|date", name)))
    return []
