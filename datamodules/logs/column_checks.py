"""Chooses a log's columns by their contents too. The names propose, and the first rows confirm, remark or object."""

from dataclasses import replace

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.logs.event_rows import EventRows
from datamodules.logs.ids import DOUBTFUL, PLACEHOLDERS
from datamodules.options import DataOptions
from datamodules.tables.column_roles import (
    CITIES,
    GOODS,
    ITEM_LISTS,
    PLACES,
    SESSIONS,
    USERS,
    Roles,
    find,
    flagged,
    listed,
    names_id,
    normalised,
    which_time,
    words_of,
)
from datamodules.tables.times import holds_dates
from datamodules.tables.values import Labels, holds_lists, texts

MAX_PEOPLE = 4
"""A session with more is remarked on."""
CODE_WORDS = {"number", "num", "no", "code", "version", "isbn", "ean", "upc", "phone", "count"}
"""A column whose name ends so holds no dates, whatever its values look like."""
FIRST_SESSION = r"\D*0*[01](?:\.0)?"
"""Such as 1, 0, s1 or session_001."""
_NO_IDS = PLACEHOLDERS | DOUBTFUL | {""}


def roles_by_name(head: pd.DataFrame, options: DataOptions) -> tuple[Roles, list[str]]:
    """The roles as the names and flags give them, but an id that is mostly empty gives way to a fuller one."""
    columns = list(head.columns)
    chosen = {find(columns, name) for name in flagged(options)}
    roles = Roles.of(columns, options)
    sparse = []
    for kind in ([*SESSIONS, *USERS], GOODS):
        rivals = [name for name in _single(head) if normalised(name) in kind]
        shares = {name: _ids(head, name).notna().mean() for name in rivals if len(rivals) > 1}
        sparse += [name for name, share in shares.items() if 2 * share < max(shares.values()) and name not in chosen]
    passed_over = [name for name in sparse if name in roles.ids]
    if passed_over:
        roles = Roles.of([name for name in columns if name not in sparse], options)
    if not options.time and len(roles.times) == 2 and holds_dates(head[roles.times[1]]):
        roles = replace(roles, times=roles.times[1:])  # a full timestamp beside its date
    return roles, [f"Passed over {name!r}, which is mostly empty." for name in passed_over]


def check_guesses(events: EventRows) -> list[str]:
    """Refuses roles that the first events speak against, and returns notes on what else the table holds."""
    head, roles, options = events.head, events.roles, events.options
    notes = []
    if not options.item:
        _check_place_is_item(head, roles)
        if len(head.columns) > 2 + len(roles.times):
            order = " and ".join(map(repr, roles.times)) or "the rows"
            sequence = " and ".join(map(repr, roles.sequence))
            notes.append(f"Taking {sequence} as the sequence and {roles.item!r} as the item, in the order of {order}.")
        notes += _rival_items(head, roles)
    if events.has_lists and roles.item not in events.filtered_columns:
        _check_no_padding(head, roles.item)
    if not (options.sequence or options.user) and len(roles.sequence) == 1:
        notes += _rival_sequences(head, roles)
    if not options.time:
        notes += _unused_dates(head, roles)
    return notes


def _check_no_padding(head: pd.DataFrame, item: str) -> None:
    """Refuses lists of one length that are filled up with zeros."""
    are_even = head.index.value_counts().nunique() == 1
    if are_even and (_ids(head, item) == "0").mean() > 0.1:
        flags = f"--where '{item}!=0', or --where '{item}~*' to keep it"
        raise UsageError(f"The lists in {item!r} seem to be padded with 0. Pass {flags}.")


def _check_place_is_item(head: pd.DataFrame, roles: Roles) -> None:
    """Refuses a place as the item if it stays the same through most sequences: it is where the person lives."""
    if normalised(roles.item) not in (*PLACES, *CITIES) or roles.are_trips:
        return
    places = _ids(head, roles.item).groupby([_ids(head, name) for name in roles.sequence])
    n_places = places.nunique()[places.size() > 2]
    if (n_places == 1).mean() > 0.5:
        raise UsageError(
            f"Most sequences keep to one {roles.item!r}, so it is hardly the item to predict. "
            f"The columns are {listed(head.columns)}. Say which to use with --item."
        )


def _rival_items(head: pd.DataFrame, roles: Roles) -> list[str]:
    """A note on each other column that names goods, and tells apart more or fewer of them."""
    lists = [name for name in head.columns if normalised(name) in ITEM_LISTS and name != roles.item]
    if lists:
        raise UsageError(f"Does {lists[0]!r} or {roles.item!r} hold the events? Pass --item {lists[0]!r}, say.")
    rivals = [name for name in _unused(head, roles) if normalised(name) in (*GOODS, "variantid")]
    return _remarks(head, roles.item, rivals, "--item", coarser_too=True)


def _rival_sequences(head: pd.DataFrame, roles: Roles) -> list[str]:
    """A note on each other column of people or sessions that is finer or fuller."""
    (sequence,) = roles.sequence
    others = [name for name in _unused(head, roles) if names_id(name) or "session" in words_of(name)]
    if not others:
        return []
    head = head.loc[_ids(head, roles.item).notna().to_numpy(), [sequence, *others]]
    share = _ids(head, sequence).notna().mean()
    if share < 0.5:
        fuller = [name for name in others if _is_fuller_grouping(_ids(head, name), 2 * share)]
        if fuller:
            raise UsageError(
                f"{sequence!r} is empty in {1 - share:.0%} of the rows. Pass --sequence {fuller[0]!r}, say, "
                f"or --sequence {sequence!r} to drop those rows."
            )
    rivals = [name for name in others if normalised(name) in (*SESSIONS, *USERS) or "session" in words_of(name)]
    return _remarks(head, sequence, rivals, "--sequence", coarser_too=False)


def _is_fuller_grouping(ids: pd.Series, share: float) -> bool:
    """Whether more than this share of the rows have an id, and they are not all the same or all different."""
    return bool(ids.notna().mean() > share) and 1 < ids.nunique() < ids.count()


def _remarks(head: pd.DataFrame, chosen: str, rivals: list[str], flag: str, coarser_too: bool) -> list[str]:
    """Names the rivals that differ from the chosen column. One with a bare name must not be far the coarser."""
    notes = []
    for rival in rivals:
        own, other = _ids(head, chosen), _ids(head, rival)
        is_bare = not normalised(chosen).endswith(("id", "asin", "sku"))
        if is_bare and other.nunique() > 2 * own.nunique() and normalised(rival) in (*SESSIONS, *USERS, *GOODS):
            raise UsageError(
                f"{rival!r} has far more values than {chosen!r}. Say which to use, as with {flag} {rival!r}."
            )
        if other.count() > 1.05 * own.count():
            difference = "is filled in more rows"
        elif other.nunique() > own.nunique():
            difference = "has more values"
        elif other.nunique() < own.nunique() and coarser_too:
            difference = "has fewer values"
        else:
            continue
        notes.append(f"{rival!r} {difference} than {chosen!r}. To use it instead, pass {flag} {rival!r}.")
    return notes


def with_sessions_apart(head: pd.DataFrame, roles: Roles, may_join: bool, may_ask: bool) -> tuple[Roles, list[str]]:
    """Joins the user to the session's id if sessions are numbered for each user. Other sharing is asked about."""
    session = roles.sequence[0]
    people = [name for name in _unused(head, roles) if normalised(name) in USERS]
    user = roles.user or max(people, key=lambda name: _ids(head, name).count(), default=None)
    if user in (None, session) or len(roles.sequence) > 1 or normalised(session) in USERS:
        return roles, []
    sessions = _ids(head, session).cat
    pairs = pd.DataFrame({"user": _ids(head, user).cat.codes, "session": sessions.codes})
    pairs = pairs[(pairs >= 0).all(axis=1)]
    is_first = np.asarray(sessions.categories.str.fullmatch(FIRST_SESSION), bool)
    has_first = pd.Series(is_first[pairs["session"]], pairs.index).groupby(pairs["user"]).any()
    n_people = pairs.groupby("session")["user"].transform("nunique")
    both = f"{user},{session}"
    most_start_at_one = len(has_first) > 1 and has_first.mean() >= 0.8
    if may_join and most_start_at_one and (n_people > 1).any() and 2 * len(pairs) > len(head):
        note = f"{session!r} starts again for each {user!r}, so the two are joined, as by --sequence {both!r}."
        return replace(roles, sequence=[user, session]), [note]
    # Two users in one session may be a visitor who logged in, unless the sessions are small numbers.
    most_people = 1 if sessions.categories.str.fullmatch(r"\d{1,3}").all() else 2
    if (n_people > most_people).mean() > 0.5:
        sharing = f"Several values of {user!r} share one {session!r}. Pass --sequence {both!r} to keep them apart"
        if may_ask:
            raise UsageError(f"{sharing}, or --sequence {session!r} to merge them.")
        return roles, [f"{sharing}."]
    if n_people.max() > MAX_PEOPLE:
        crowded = sessions.categories[pairs["session"][n_people.idxmax()]]
        crowd = f"{n_people.max():,} values of {user!r} share the {session!r} {crowded}"
        return roles, [f"{crowd}. If it stands for none, pass --where '{session}!={crowded}'."]
    return roles, []


def _unused_dates(head: pd.DataFrame, roles: Roles) -> list[str]:
    """Asks about a column of dates that may be the events' time, and names any other."""
    others = [name for name in _unused(head, roles) if CODE_WORDS.isdisjoint(words_of(name)[-1:])]
    dates = [name for name in others if not names_id(name) and holds_dates(head[name])]
    if not dates:
        return []
    if not roles.times:
        raise which_time(dates)
    times = ",".join(roles.times)
    sequences = [_ids(head, name) for name in roles.sequence]
    moving = [name for name in dates if (_ids(head, name).groupby(sequences).nunique() > 1).any()]
    if moving and not holds_dates(head[roles.times[0]]):
        flags = f"--time {times!r} to do without them, or --time '{moving[0]},{times}' to order by both"
        raise UsageError(f"{moving[0]!r} holds dates. Pass {flags}.")
    n_times = len(head[roles.times].drop_duplicates())
    finer = [name for name in moving if head[name].nunique() > 2 * n_times]
    if finer:
        raise UsageError(f"{finer[0]!r} has finer dates than {times!r}. Say which orders the events with --time.")
    return [f"The dates in {listed(dates)} are not used. --time names the column that is."]


def _single(head: pd.DataFrame) -> list[str]:
    """The columns that have a name of their own and hold no lists."""
    unique = head.columns.drop_duplicates(keep=False)
    return [name for name in unique if not holds_lists(head[name][:100])]


def _unused(head: pd.DataFrame, roles: Roles) -> list[str]:
    return [name for name in _single(head) if name not in roles.names]


def _ids(head: pd.DataFrame, name: str) -> pd.Series:
    """A column of ids as categories, without anything that may stand for no id."""
    column = head[name]
    codes, distinct = (column if column.dtype.kind in "iu" else texts(column)).factorize()
    ids = Labels(codes, texts(pd.Series(distinct)).to_numpy(object)).without(_NO_IDS)
    return pd.Series(pd.Categorical.from_codes(ids.codes, pd.Index(ids.texts, dtype=str), validate=False))
