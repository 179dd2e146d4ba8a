"""A table as a row for each event: its lists are spread over rows, and `--where` chooses among those."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from datamodules.options import DataOptions
from datamodules.tables.column_roles import Roles, find
from datamodules.tables.conditions import Filter, target_names
from datamodules.tables.nested import exploded, matches_lengths, split_lists
from datamodules.tables.table import HEAD_SIZE, Table
from datamodules.tables.times import holds_dates
from datamodules.tables.values import holds_lists
from datamodules.utils import disk

LIST_ROWS = 1000
"""So many rows tell which columns go with a list of items, and how long it is."""
IN_LIST = " position in list"
"""A column that tells a list's items apart. No column of a table starts with a space."""


@dataclass(eq=False)
class EventRows:
    """The events of a table, in the order of its rows."""

    table: Table
    roles: Roles
    options: DataOptions
    separator: str | None
    """What parts the items in a cell of text."""
    notes: list[str] = field(default_factory=list)
    """They are complete once `pieces` has been read to its end."""

    @cached_property
    def head(self) -> pd.DataFrame:
        """The first events. If `--where` keeps none of them, they stand for those that it does keep."""
        kept = self._filter().kept(self._unfiltered_head)
        return kept if len(kept) else self._unfiltered_head

    def pieces(self, names: Iterable[str], each_must_match: bool = False) -> Iterator[pd.DataFrame]:
        """These columns, with an index of the places of their rows. The pieces hold the same rows every time."""
        chosen = self._filter()
        names = [*names, *chosen.columns, *([self.roles.item] if self.has_lists else [])]
        for piece in self.table.pieces(names, max(disk.PIECE // self._events_each, 1)):
            piece = chosen.kept(self._spread(piece))
            if len(piece):
                yield piece
        self.notes = chosen.conclude(self._unfiltered_head, each_must_match)
        if self.has_lists:
            order = ", taken as oldest first" if self.has_untimed_lists else ""
            self.notes.insert(0, f"Each cell of {self.roles.item!r} is a list of items{order}.")

    @property
    def filtered_columns(self) -> list[str]:
        return self._filter().columns

    @property
    def has_untimed_lists(self) -> bool:
        """Whether the items of a list share their row's time."""
        return self.has_lists and not any(name in self._lists for name in self.roles.times)

    def _filter(self) -> Filter:
        return Filter("--where", self.options.where, self.table.columns, self.roles.ids, self.options)

    @cached_property
    def _unfiltered_head(self) -> pd.DataFrame:
        head = self.table.head.head(max(HEAD_SIZE // self._events_each, 100))
        return self._spread(head).drop(columns=IN_LIST, errors="ignore")

    @property
    def has_lists(self) -> bool:
        return self.roles.item in self._lists

    @cached_property
    def _lists(self) -> dict[str, str | None]:
        """The columns that have a value for each of a row's items, each with its separator if it is text."""
        head = self.table.head.head(LIST_ROWS)
        item = self.roles.item
        separator = self.separator
        items = split_lists(head[item], separator) if separator else head[item]
        if not holds_lists(items):
            return {}
        lists = {item: separator}
        for name, column in head.loc[:, ~head.columns.duplicated(keep=False)].items():
            is_one_value = name in self.roles.ids or (separator == " " and holds_dates(column))  # a day and its hour
            own_separator = None if holds_lists(column) or is_one_value else separator
            if name != item and matches_lengths(split_lists(column, own_separator) if own_separator else column, items):
                lists[name] = own_separator
        return lists

    @cached_property
    def _gapless(self) -> list[str]:
        """The columns whose lists need a value for each item. A gap in one of `--target` would hide targets."""
        marks = filter(None, [self.options.weight, *target_names(self.options)])
        return [*self.roles.names, *filter(None, (find(self.table.columns, name) for name in marks))]

    @cached_property
    def _events_each(self) -> int:
        """About how many events a row holds."""
        head = self.table.head.head(LIST_ROWS)
        return max(len(self._spread(head)) // len(head), 1)

    def _spread(self, piece: pd.DataFrame) -> pd.DataFrame:
        if not self.has_lists:
            return piece
        piece = piece.loc[:, ~piece.columns.duplicated()]
        lists = {name: separator for name, separator in self._lists.items() if name in piece}
        split = {name: split_lists(piece[name], separator) for name, separator in lists.items() if separator}
        item, *others = lists
        rows, positions = exploded(piece.assign(**split), item, others, required=self._gapless)
        return rows.assign(**{IN_LIST: positions})
