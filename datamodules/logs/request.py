"""What is to be read, and how."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.logs.log import SYNTHETIC_MARKER, SYNTHETIC_TRIPS
from datamodules.options import CONDITION_FLAGS, Column, DataOptions
from datamodules.tables.column_roles import NO_COLUMN, USERS, USUAL, find, flagged, names_in, time_names
from datamodules.tables.conditions import Condition, target_names
from datamodules.tables.nested import with_fields
from datamodules.tables.sequence_lines import check_no_table
from datamodules.tables.sources import DataSource, label_of, paths_of
from datamodules.tables.table import Table, open_table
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
    resources: ExitStack
    """Holds the table's temporary files until the log is read."""
    is_update: bool = False
    """Whether the events are to join that run's. Their items then extend the vocabulary, and no column may lack."""

    @property
    def is_queries(self) -> bool:
        return self.vocabulary is not None

    @property
    def folder(self) -> Path | None:
        """The source, if it is one folder."""
        paths = paths_of(self.source)
        return paths[0] if len(paths) == 1 and paths[0].is_dir() else None

    @property
    def name(self) -> str:
        """What to call the data in output."""
        if self.source is None:
            return SYNTHETIC_TRIPS
        paths = [path.resolve() for path in paths_of(self.source)]
        name = label_of([path.name for path in paths])
        is_synthetic = any(((path if path.is_dir() else path.parent) / SYNTHETIC_MARKER).exists() for path in paths)
        return f"{name} (synthetic)" if is_synthetic else name

    @property
    def label(self) -> str:
        """What to call it in an error."""
        return SYNTHETIC_TRIPS if self.source is None else label_of(self.source)

    @cached_property
    def table(self) -> Table:
        """The source as one table, with a column for each field of its nested records."""
        assert self.source is not None
        names = flagged(self.options)
        by_number = bool(names) and all(name.isdecimal() for name in names)
        header_words = USUAL if by_number else [*USUAL, *names]
        with about(self.label):
            opening = open_table(self.source, header_words, lines=self.is_queries or not by_number, by_number=by_number)
            fields = [*names, *target_names(self.options)]
            table = Table([with_fields(part, fields) for part in self.resources.enter_context(opening).parts])
            if table.numbered and not by_number:
                advice = "Name the columns with --sequence, --item and --time, by number if there is no header."
                raise table.no_header(advice)
            if table.is_lines and not self.is_queries:
                check_no_table(table.head)
        return table

    def given_options(self) -> DataOptions:
        """The options without the remembered ones."""
        return DataOptions(**self.options.model_dump(exclude=set(self.remembered)))

    def options_for(self, columns: list[str]) -> tuple[DataOptions, list[str]]:
        """The options that a table with these columns is read by, and a note on the flags that are passed over."""
        options = self.options
        named = {flag: [getattr(options, flag)] for flag in ("item", "user", "weight") if getattr(options, flag)}
        if options.type not in (None, NO_COLUMN):
            named["type"] = [options.type]
        named = {"sequence": names_in(options.sequence, columns), **named}
        named["time"] = time_names(columns, options)
        lacking = [flag for flag, names in named.items() if not all(find(columns, name) for name in names)]
        absent = [flag for flag in lacking if flag in self.remembered]

        changes: dict[str, Any] = dict.fromkeys(absent)
        if "session_gap" in self.remembered and "user" in absent and not find(columns, *USERS):
            changes["session_gap"] = None

        passed_over = [f"--{flag} {getattr(options, flag)}" for flag in absent]
        for flag in CONDITION_FLAGS:
            if flag not in self.remembered:
                continue
            conditions = getattr(options, flag)
            changes[flag] = [text for text in conditions if find(columns, Condition.parse(text).column)]
            passed_over += [f"--{flag} {text}" for text in conditions if text not in changes[flag]]
        if passed_over and self.is_update:
            raise UsageError(f"The run was fitted with {', '.join(passed_over)}, and there is no such column.")
        notes = [f"Passed over {', '.join(passed_over)}: there is no such column."] if passed_over else []
        return options.model_copy(update=changes), notes
