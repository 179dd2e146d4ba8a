"""A table as a row for each event: its lists are spread over rows, and `--where` chooses among those."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from datamodules.options import DataOptions
from datamodules.tables.column_roles import Roles
from datamodules.tables.conditions import Filter
from datamodules.tables.nested import exploded, matches_lengths, split_lists
from datamodules.tables.table import HEAD_SIZE, Table
from datamodules.tables.values import holds_lists, texts
from datamodules.utils import disk
from datamodules.vocabulary import NO_ITEM, Vocabulary

LIST_SEPARATORS = ("|", ";", ",", " ")
IN_LIST = " position in list"
"""A column that tells a list's items apart. No column of a table starts with a space."""
_LIST_NAME = re.compile(r"(list|seq|sequence|history|ids)$", re.IGNORECASE)


@dataclass(eq=False)
class EventRows:
    """The events of a table, in the order of its rows."""

    table: Table
    roles: Roles
    options: DataOptions
    vocabulary: Vocabulary | None
    """A fitted run's, when the events are queries."""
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
        names = [*names, *chosen.columns, *([self.roles.item] if self._has_lists else [])]
        for piece in self.table.pieces(names, max(disk.PIECE // self._events_each, 1)):
            piece = chosen.kept(self._spread(piece))
            if len(piece):
                yield piece
        self.notes = chosen.conclude(self._unfiltered_head, each_must_match)
        if self._has_lists:
            order = ", taken as oldest first" if self.has_untimed_lists else ""
            self.notes.insert(0, f"Each cell of {self.roles.item!r} is a list of items{order}.")

    @property
    def filtered_columns(self) -> list[str]:
        return self._filter().columns

    @property
    def has_untimed_lists(self) -> bool:
        """Whether the items of a list share their row's time."""
        return self._has_lists and not any(name in self._lists for name in self.roles.times)

    def _filter(self) -> Filter:
        return Filter(self.table.columns, self.roles.ids, self.options)

    @cached_property
    def _unfiltered_head(self) -> pd.DataFrame:
        head = self.table.head.head(max(HEAD_SIZE // self._events_each, 100))
        return self._spread(head).drop(columns=IN_LIST, errors="ignore")

    @property
    def _has_lists(self) -> bool:
        return self.roles.item in self._lists

    @cached_property
    def _lists(self) -> dict[str, str | None]:
        """The columns that have a value for each of a row's items, each with its separator if it is text."""
        head = self.table.head.head(1000)
        item = self.roles.item
        separator = self._separator_of(head)
        items = split_lists(head[item], separator) if separator else head[item]
        if not holds_lists(items):
            return {}
        lists = {item: separator}
        for name, column in head.loc[:, ~head.columns.duplicated(keep=False)].items():
            if name in self.roles.ids:
                continue
            own_separator = None if holds_lists(column) else separator
            if matches_lengths(split_lists(column, own_separator) if own_separator else column, items):
                lists[name] = own_separator
        return lists

    @cached_property
    def _events_each(self) -> int:
        """About how many events a row holds."""
        head = self.table.head.head(1000)
        return max(len(self._spread(head)) // len(head), 1)

    def _spread(self, piece: pd.DataFrame) -> pd.DataFrame:
        if not self._has_lists:
            return piece
        piece = piece.loc[:, ~piece.columns.duplicated()]
        lists = {name: separator for name, separator in self._lists.items() if name in piece}
        split = {name: split_lists(piece[name], separator) for name, separator in lists.items() if separator}
        item, *others = lists
        rows, positions = exploded(piece.assign(**split), item, others)
        return rows.assign(**{IN_LIST: positions})

    def _separator_of(self, head: pd.DataFrame) -> str | None:
        """What parts the items, if the item column is text that lists several. `New York` is one item."""
        column = head[self.roles.item]
        if (column.dtype.kind != "O" and not pd.api.types.is_string_dtype(column.dtype)) or holds_lists(column):
            return None
        cells = texts(column)
        cells = cells[cells != ""]
        if self.vocabulary is not None and (self.vocabulary.encode(cells) != NO_ITEM).mean() > 0.5:
            return None
        separator = next((mark for mark in LIST_SEPARATORS if cells.str.contains(mark, regex=False).mean() > 0.2), None)
        if len(cells) and cells.str.fullmatch(r"(?s)\[.*\]|\{.*,.*\}").all():
            return "," if cells.str.contains(",").any() else " "
        if separator is None:
            return None
        words = split_lists(cells, separator)
        lengths = words.list.len()
        vary = lengths.nunique() > 1 and lengths.max() > 2
        are_codes = texts(words.list.flatten()).str.contains(r"\d").all()
        are_large_numbers = cells.str.fullmatch(r"\d{1,3}([, ]\d{3})*").all()
        one_row_each = not head[self.roles.sequence].astype(str).duplicated().any()
        is_list = vary and (one_row_each or (are_codes and not are_large_numbers))
        return separator if is_list or _LIST_NAME.search(self.roles.item) else None
