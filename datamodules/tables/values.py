"""A column as it came, to ids, numbers or vectors. Every dtype gives what its text in a CSV file would."""

import datetime as dt
import unicodedata
import uuid
from collections.abc import Collection
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import UsageError, unknown
from datamodules.tables.part import as_array, as_column
from datamodules.utils.hashing import keys_of

MAX_ID_LENGTH = 4096
NO_VALUE = ["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n", "-", "#div/0!", "#value!", "#ref!"]
"""What stands for a missing number or time. An id may be any of these but the first."""
TRUTHS = {"true": "1", "false": "0"}

_NUMBER = r"[+-]?(?:\d+|[1-9]\d{{0,2}}(?:[{group} '\xa0\u202f]\d{{3}})+)?(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
_MARKS = {"point": (".", ","), "comma": (",", ".")}


class Labels(NamedTuple):
    """Ids as codes into their distinct texts. A missing id has the code -1."""

    codes: np.ndarray
    texts: np.ndarray

    def keys(self) -> np.ndarray:
        """The key of each row. Missing values share that of the empty text."""
        return keys_of(np.append(self.texts, ""))[self.codes]

    def values(self) -> np.ndarray:
        """The text of each row, which is empty for a missing id."""
        return np.append(self.texts, "")[self.codes]

    def without(self, unwanted: Collection[str]) -> "Labels":
        """The same rows, in which these texts are missing values."""
        is_kept = ~pd.Index(self.texts, dtype=object).isin(unwanted)
        if is_kept.all():
            return self
        new_codes = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
        return Labels(np.append(new_codes, -1)[self.codes], self.texts[is_kept])


def place_of(index: pd.Index, row: int) -> str:
    """Where a row stands, for a message: `line 5`, or `line 5 of b.csv` if the index is named `line of b.csv`."""
    unit, _, file = str(index.name or "row").partition(" ")
    return f"{unit} {index[row]} {file}".strip()


def bad_cell(column: pd.Series, wrong: np.ndarray | pd.Series, complaint: str) -> UsageError:
    """The error that quotes the first cell within the mask `wrong`, and says where it is."""
    row = int(np.argmax(wrong))
    value = str(column.iloc[row])[:60]
    return UsageError(f"{value!r} in {column.name!r} on {place_of(column.index, row)} {complaint}")


def text_of(value: Any) -> str:
    """One value as a CSV file would hold it."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Decimal):
        return format(value, "f")
    return value.isoformat() if isinstance(value, dt.date | dt.time) else str(value)


def is_list(value: Any) -> bool:
    """Whether a cell holds any kind of collection."""
    return isinstance(value, list | tuple | set | dict | np.ndarray)


def holds_lists(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.ArrowDtype):
        return bool(pa.types.is_nested(column.dtype.pyarrow_dtype))
    return column.dtype == object and any(map(is_list, column))


def texts(column: pd.Series) -> pd.Series:
    """Each value as text; the empty text if it is missing."""
    if isinstance(column.dtype, pd.StringDtype):
        return column.astype(str).str.strip().fillna("")
    if pd.api.types.is_integer_dtype(column.dtype):
        return pd.Series(pc.cast(pa.array(column), pa.large_string()), column.index, str, column.name).fillna("")
    return pd.Series([text_of(value) for value in column.array], column.index, str, column.name)


def labels(column: pd.Series) -> Labels:
    """Reads a column of ids. Values with the same text are one id, and an empty one is missing."""
    if pd.api.types.is_integer_dtype(column.dtype):  # distinct numbers are distinct texts
        codes, distinct = column.factorize()
        return Labels(codes, texts(pd.Series(distinct)).to_numpy(object))
    if column.dtype == pd.ArrowDtype(pa.uuid()):
        codes, distinct = pd.Series(as_column(as_array(column).storage)).factorize()
        return Labels(codes, np.array([str(uuid.UUID(bytes=value)) for value in distinct], object))
    if holds_lists(column):
        raise bad_cell(column, column.map(is_list), "is a list. Give each event a row of its own.")
    codes, distinct = column.factorize()
    if isinstance(distinct, pd.CategoricalIndex):
        distinct = np.asarray(distinct)
    values = pd.Series(distinct).infer_objects()

    def refuse(wrong_values: np.ndarray, complaint: str) -> None:
        if wrong_values.any():
            raise bad_cell(column, np.append(wrong_values, False)[codes], complaint)

    if pd.api.types.is_float_dtype(values.dtype):
        mantissa_bits = np.finfo(getattr(values.dtype, "numpy_dtype", values.dtype)).nmant
        inexact = (values.abs() > 2 ** (mantissa_bits + 1)).to_numpy(bool)
        refuse(inexact, "is a float too large to be an exact id. Use text.")
    written = composed(texts(values))
    too_long = (written.str.len() > MAX_ID_LENGTH).to_numpy()
    refuse(too_long, f"is longer than {MAX_ID_LENGTH} characters.")
    written = written.mask(written == "")
    if written.equals(values):  # they are still distinct
        return Labels(codes, written.to_numpy(object))
    merged, ids = written.factorize()
    return Labels(np.append(merged, -1)[codes], np.asarray(ids, dtype=object))


def composed(ids: pd.Series) -> pd.Series:
    """Texts in Unicode's normal form C, in which `é` is always one character."""
    if pc.all(pc.string_is_ascii(as_array(ids))).as_py() is not False:
        return ids
    return ids.map(partial(unicodedata.normalize, "NFC"))


def present(column: pd.Series) -> pd.Series:
    """The values of a column of numbers or times, as text, with NaN for the missing ones."""
    written = texts(column)
    return written.mask(written.str.lower().isin(NO_VALUE))


def try_numbers(column: pd.Series, decimal: str | None = None) -> pd.Series | None:
    """The column as numbers (whole ones exactly, others as floats), or None if it holds anything else."""
    if decimal is not None and decimal not in _MARKS:
        raise unknown("--decimal", decimal, _MARKS)
    if pd.api.types.is_integer_dtype(column.dtype) or pd.api.types.is_float_dtype(column.dtype):
        return column
    written = present(column)
    if decimal != "comma":
        plain = _cast(written)
        if plain is not None:
            return plain
    conventions = [_MARKS[decimal]] if decimal else list(_MARKS.values())
    readings = []
    for mark, group in conventions:
        if _all_written_with(written, mark, group):
            readings.append(_cast(_in_plain_digits(written, mark, group)))
    if len(readings) == 2 and readings[0] is not None and readings[1] is not None:
        differ = (readings[0] != readings[1]).fillna(False)
        if differ.any():
            raise bad_cell(column, differ, "may have a decimal comma or not. Pass --decimal comma or --decimal point.")
    return readings[0] if readings else None


def _all_written_with(written: pd.Series, mark: str, group: str) -> bool:
    """Whether every value is a number with this decimal mark and this separator of thousands."""
    pattern = _NUMBER.format(mark=mark, group=group).replace(r"\xa0\u202f", "\xa0\u202f")
    head = written.head(100)  # tried first, to fail early
    return all(part.dropna().str.fullmatch(pattern).all() for part in (head, written))


def _in_plain_digits(written: pd.Series, mark: str, group: str) -> pd.Series:
    ungrouped = written.str.replace(f"[{group} '+\xa0\u202f]", "", regex=True)
    return ungrouped.str.replace(mark, ".")


def _cast(written: pd.Series) -> pd.Series | None:
    """Plain digits as int64, or else as float64, or else None."""
    values = pa.array(written)
    for kind in (pa.int64(), pa.float64()):
        try:
            pc.cast(values[:100], kind)  # a cast that fails is slow, so try a few values first
            return pd.Series(pc.cast(values, kind), written.index, pd.ArrowDtype(kind), written.name)
        except pa.ArrowInvalid:
            continue
    return None


def numbers(column: pd.Series, decimal: str | None = None) -> np.ndarray:
    """float64, with NaN for what is missing or infinite."""
    found = column if pd.api.types.is_bool_dtype(column.dtype) else try_numbers(column, decimal)
    if found is None:
        found = try_numbers(present(column).str.lower().replace(TRUTHS), decimal)
    if found is None:
        raise not_a_number(column)
    values = found.to_numpy(np.float64, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def whole_numbers(column: pd.Series, least: int) -> np.ndarray:
    """int64 values. A cell that is missing, fractional or below `least` is an error."""
    values = numbers(column)
    wrong = ~((values >= least) & (values % 1 == 0))
    if wrong.any():
        raise bad_cell(column, wrong, f"is not a whole number from {least} upwards.")
    return values.astype(np.int64)


def not_a_number(column: pd.Series) -> UsageError:
    """The error that points to the cell which keeps a column from being read as numbers."""
    written = present(column).fillna("0")
    wrong = ~written.str.fullmatch(r"[+-]?[.,]?\d[\d., ]*(?:[eE][+-]?\d+)?")
    if wrong.any():
        return bad_cell(column, wrong, "is not a number.")
    return bad_cell(column, written.str.contains(r"[, ]|\..*\."), "is not written like the column's other numbers.")


def vectors(column: pd.Series, width: int | None = None) -> np.ndarray:
    """float32 rows from lists, or from text such as `[0.1, 0.2]` or `0.1 0.2`. A missing one is all zeros."""
    try:
        if holds_lists(column):
            rows = [np.asarray(value if is_list(value) else [], np.float32).ravel() for value in column]
        else:
            words = present(column).fillna("").str.replace(r"[\[\](),;|]", " ", regex=True)
            rows = [np.array(row.split(), np.float32) for row in words]
    except (TypeError, ValueError) as error:
        raise UsageError(f"The column {column.name!r} must hold vectors of numbers: {error}.") from None
    widths = np.array([len(row) for row in rows], dtype=np.int64)
    width = width or int(np.bincount(widths[widths > 0], minlength=1).argmax())  # the most common one
    uneven = (widths > 0) & (widths != width)
    if uneven.any():
        raise bad_cell(column, uneven, f"does not have {width} numbers, as the other vectors do.")
    matrix = np.zeros((len(rows), width), np.float32)
    if widths.any():
        matrix[widths > 0] = [row for row in rows if len(row)]
    return np.nan_to_num(matrix, posinf=0, neginf=0)
