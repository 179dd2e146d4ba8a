"""Conditions on a table's rows, such as `rating>=4`. They are data, and never become code or SQL."""

import fnmatch
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.options import DataOptions
from datamodules.tables.column_roles import listed, names_id, need
from datamodules.tables.time_scales import NO_TIME
from datamodules.tables.times import holds_dates, read_times
from datamodules.tables.values import TRUTHS, bad_cell, composed, labels, not_a_number, texts, try_numbers

_FORM = re.compile(r"(?s)\s*(.+?)\s*(!=|!~|<=|>=|==|[=<>~])\s*(.*?)\s*")
_COMPARISONS = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
MAX_DIGITS = 40


class Condition(NamedTuple):
    """A column, an operator and a value."""

    column: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str, flag: str = "--where") -> Self:
        found = _FORM.fullmatch(text)
        if not found:
            raise UsageError(
                f"{flag} {text} is not a column, then one of = != < <= > >= ~ !~, then a value. "
                "In a shell, put it in quotes."
            )
        column, sign, value = found.groups()
        return cls(column, sign.replace("==", "="), composed(pd.Series([value], dtype=str))[0])

    def __str__(self) -> str:
        return "".join(self)

    @property
    def names_values(self) -> bool:
        """Whether it says what to keep. Several such conditions on one column are alternatives."""
        return self.operator in ("=", "~")

    def holds(self, column: pd.Series, is_id: bool, options: DataOptions) -> np.ndarray:
        """Mask of the cells that meet the condition. An empty one meets only `COLUMN=` and what is negated."""
        if self.operator.startswith("!"):
            return ~self._replace(operator=self.operator[1:]).holds(column, is_id, options)
        if not self.value and self.operator == "=":
            return (texts(column) == "").to_numpy(bool)
        if column.dtype.kind == "M" and self.operator != "~":
            return self._on_times(column, options)
        compares_numbers = column.dtype.kind in "iuf" and self.operator != "~" and not is_id
        if compares_numbers and (number := self._number(options)) is not None:
            return self._compare(column, number)
        codes, distinct = labels(column)
        _, first_rows = np.unique(codes[codes >= 0], return_index=True)
        written = pd.Series(distinct, column.index[codes >= 0][first_rows], str, column.name)
        return np.append(self._on_texts(written, is_id, options), False)[codes]

    def _on_texts(self, written: pd.Series, is_id: bool, options: DataOptions) -> np.ndarray:
        """The same for distinct texts, which may spell numbers or dates."""
        if self.operator == "~":
            return np.array([fnmatch.fnmatchcase(text, self.value) for text in written], bool)
        if is_id or not len(written):
            return self._on_ids(written)
        number = self._number(options)
        is_about_dates = holds_dates(pd.Series([self.value])) and bool(self.operator != "=" or options.time_format)
        if number is None and (is_about_dates or holds_dates(written)):
            return self._on_times(written, options)
        numbers = _as_numbers(written, options.decimal)
        if number is not None and numbers is not None:
            return self._compare(numbers, number)
        if self.operator == "=":  # the column may be a mixture, such as the sizes 4.0 and XL
            as_numbers = pd.to_numeric(written, errors="coerce").astype(float)
            return self._compare(written, self.value) | self._compare(as_numbers, np.nan if number is None else number)
        if number is not None:
            raise not_a_number(written)
        if numbers is not None:
            raise UsageError(f"{self.column!r} holds numbers, and {self.value!r} in {self} is none.")
        return self._compare(written, self.value)

    def _on_ids(self, ids: pd.Series) -> np.ndarray:
        """Ids compare as text. An order in which 20 comes after 100 is refused, as nobody means it."""
        holds = self._compare(ids, self.value)
        if self.operator != "=" and self.value.isdecimal():
            differs = holds != self._compare(ids.str.zfill(MAX_DIGITS), self.value.zfill(MAX_DIGITS))
            surprising = differs & ids.str.isdecimal()
            if surprising.any():
                raise bad_cell(ids, surprising, f"is an id, so {self} would order it as text. Use = or ~.")
        return holds

    def _number(self, options: DataOptions) -> float | None:
        """The value as a number, if it is one."""
        decimal = options.decimal if "," in self.value else None
        numbers = _as_numbers(pd.Series([self.value], dtype=str, name=str(self)), decimal)
        return None if numbers is None or numbers.isna().all() else numbers.tolist()[0]

    def _compare(self, values: pd.Series, value: Any) -> np.ndarray:
        if values.dtype.kind == "f":  # NumPy rounds the value to the column's precision, so 4.1 finds a float32
            return _COMPARISONS[self.operator](values.to_numpy(f"f{values.dtype.itemsize}", na_value=np.nan), value)
        return _COMPARISONS[self.operator](values, value).to_numpy(bool, na_value=False)

    def _on_times(self, column: pd.Series, options: DataOptions) -> np.ndarray:
        times = read_times(column, options)
        try:
            moment = read_times(pd.Series([self.value], name=self.column), DataOptions(time_format=times.format))
        except UsageError:
            moment = None
        if moment is None or moment.clock != times.clock:
            raise UsageError(f"{self} must compare dates with a date, written like 2024-05-01 or 2024-05-01T09:30.")
        return _COMPARISONS[self.operator](times.values, moment.values[0]) & (times.values != NO_TIME)


class Filter:
    """The conditions of a flag, over the pieces of a table. It counts the rows that each one matches."""

    def __init__(
        self, flag: str, written: Iterable[str], columns: Sequence[str], ids: Collection[str], options: DataOptions
    ) -> None:
        """`ids` names the columns that hold ids, besides those that are named so."""
        parsed = (Condition.parse(text, flag) for text in written)
        self.flag = flag
        self.conditions = [each._replace(column=need(columns, each.column, flag)) for each in parsed]
        self.columns = list(dict.fromkeys(condition.column for condition in self.conditions))
        self._ids = {name for name in self.columns if name in ids or names_id(name)}
        self._options = options
        self._n_matched = dict.fromkeys(self.conditions, 0)
        self._n_rows = self._n_kept = 0

    def kept(self, piece: pd.DataFrame) -> pd.DataFrame:
        """The rows that meet the conditions."""
        return piece[self.met_by(piece)] if self.conditions else piece

    def met_by(self, piece: pd.DataFrame) -> np.ndarray:
        """Mask of the rows that meet the conditions, of which there must be one."""
        required = []
        alternatives: dict[str, np.ndarray] = {}
        for condition in self._n_matched:
            name = condition.column
            holds = condition.holds(piece[name], name in self._ids, self._options)
            self._n_matched[condition] += int(holds.sum())
            if condition.names_values:
                alternatives[name] = alternatives.get(name, False) | holds
            else:
                required.append(holds)
        is_met = np.all([*required, *alternatives.values()], axis=0)
        self._n_rows += len(piece)
        self._n_kept += int(is_met.sum())
        return is_met

    def conclude(self, head: pd.DataFrame, each_must_match: bool, verb: str = "Kept") -> list[str]:
        """Notes on how many rows were chosen. It is an error if no row is left, or one condition matched none."""
        if not self.conditions:
            return []
        for condition, n_matched in self._n_matched.items():
            if not n_matched and (each_must_match or not self._n_kept):
                values = labels(head[condition.column]).texts
                raise UsageError(f"No row has {condition}. The values are {listed(values, 10) or 'empty'}.")
        if not self._n_kept:
            raise UsageError(f"No row meets all of {', '.join(map(str, self.conditions))}.")
        idle = [str(condition) for condition, n in self._n_matched.items() if n == self._n_rows]
        remark = f" Every row has {' and '.join(idle)}." if idle and each_must_match else ""
        flags = " ".join(f"{self.flag} {condition}" for condition in self.conditions)
        return [f"{verb} {self._n_kept:,} of {self._n_rows:,} rows by {flags}.{remark}"]


def target_names(options: DataOptions) -> list[str]:
    """The columns of `--target`, as the flag spells them."""
    return [Condition.parse(text, "--target").column for text in options.target]


def _as_numbers(written: pd.Series, decimal: str | None) -> pd.Series | None:
    return try_numbers(written.str.lower().replace(TRUTHS), decimal)
