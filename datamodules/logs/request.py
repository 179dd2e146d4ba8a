"""What is to be read, and how."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from datamodules.logs.log import SYNTHETIC_MARKER, SYNTHETIC_TRIPS
from datamodules.options import Column, DataOptions
from datamodules.tables.column_roles import USERS, USUAL, find, flagged, normalised, time_names
from datamodules.tables.files import DataSource, read_table
from datamodules.tables.headers import is_numbered, no_header
from datamodules.tables.text import about
from datamodules.vocabulary import Vocabulary


@dataclass(eq=False)
class LogRequest:
    """A source with its flags. Each layout in turn is asked whether it is one of its own."""

    source: DataSource | None
    """None stands for the built-in synthetic trips."""
    options: DataOptions
    columns: Mapping[str, Column]
    """The side columns to keep."""
    vocabulary: Vocabulary | None
    """A fitted run's, when the log is read as queries. An item that it lacks gets the code NO_ITEM."""
    remembered: Collection[str]
    """The names of the options that come from that run. One whose column is not there is passed over."""

    @property
    def path(self) -> Path | None:
        return Path(self.source) if isinstance(self.source, str | Path) else None

    @property
    def name(self) -> str:
        """What to call the data in output."""
        if self.path is None:
            return SYNTHETIC_TRIPS if self.source is None else "DataFrame"
        path = self.path.resolve()
        folder = path if path.is_dir() else path.parent
        return f"{path.name} (synthetic)" if (folder / SYNTHETIC_MARKER).exists() else path.name

    @property
    def label(self) -> object:
        """What to call it in an error: a path as the user gave it."""
        return self.source if self.path else self.name

    @cached_property
    def table(self) -> pd.DataFrame:
        """The source as one table."""
        assert self.source is not None
        names = flagged(self.options)
        by_number = bool(names) and all(name.isdecimal() for name in names)
        header_words = USUAL if by_number else [*USUAL, *names]
        allows_lines = self.vocabulary is not None or not by_number
        with about(self.label):
            table = read_table(self.source, header_words, lines=allows_lines)
            if is_numbered(table) and not by_number:
                advice = "Name the columns with --sequence, --item and --time, by number if there is no header."
                raise no_header(table, advice)
            n_usual = len(USUAL.intersection(map(normalised, table.columns)))
            if by_number and not is_numbered(table) and n_usual == 1:
                return read_table(self.source)  # a lone usual word, such as the event type `order`, is no header
        return table

    def take_table(self) -> pd.DataFrame:
        """Hands the table over and forgets it, so that its memory can be freed."""
        table = self.table
        del self.table
        return table

    def given_options(self) -> DataOptions:
        """The options without the remembered ones."""
        return DataOptions(**self.options.model_dump(exclude=set(self.remembered)))

    def options_for(self, columns: list[str]) -> tuple[DataOptions, list[str]]:
        """The options that a table with these columns is read by, and a note on the flags that are passed over."""
        options = self.options
        named = {flag: [getattr(options, flag)] for flag in ("sequence", "item", "user") if getattr(options, flag)}
        named["time"] = time_names(columns, options)
        lacking = [flag for flag, names in named.items() if not all(find(columns, name) for name in names)]
        absent = [flag for flag in lacking if flag in self.remembered]

        where = options.where
        if "where" in self.remembered:
            where = [condition for condition in where if find(columns, condition.partition("=")[0])]
        changes = dict.fromkeys(absent) | {"where": where}
        if "session_gap" in self.remembered and "user" in absent and not find(columns, *USERS):
            changes["session_gap"] = None

        passed_over = [f"--{flag} {getattr(options, flag)}" for flag in absent]
        passed_over += [f"--where {condition}" for condition in options.where if condition not in where]
        notes = [f"Passed over {', '.join(passed_over)}: there is no such column."] if passed_over else []
        return options.model_copy(update=changes), notes
