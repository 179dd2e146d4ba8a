"""A CSV cell that a spreadsheet would run gets a leading apostrophe, and loses it when we read it.

Apostrophes before a formula get one more, so that every text comes back as it was.
"""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_STARTS_LIKE_FORMULA = r"^'*\s*[-+=@]"
_NUMBER = r"[\d.]*(?:[eE][-+]?\d+)?"
_WORD = r"[-\pN.]*[\pL_][-\pL\pM\pN_.]*"
_ORDINARY = rf"^'*\s*[-+]+(?:{_NUMBER}|{_WORD})\s*$"
"""A signed number, or an id such as `-a_B-3`, which can call nothing."""


def escaped(texts: pa.Array) -> pa.Array:
    """The texts, with an apostrophe before each that a spreadsheet would run as a formula."""
    formulas = _are_formulas(texts)
    if not pc.any(formulas).as_py():
        return texts
    return pc.if_else(formulas, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def escaped_cell(cell: object) -> object:
    return escaped(pa.array([cell]))[0].as_py() if isinstance(cell, str) else cell


def as_csv(table: pd.DataFrame) -> str:
    """The table as CSV text with its formulas escaped. For small tables, as it goes cell by cell."""
    safe = table.map(escaped_cell).rename(columns=escaped_cell)
    return safe.to_csv(index=False, lineterminator="\r\n")  # else a lone CR would get no quotes


def unescaped(table: pd.DataFrame) -> pd.DataFrame:
    """A table that was read from CSV, with its cells as they were before `escaped`."""
    table = table.copy(deep=False)
    for name, column in table.select_dtypes("str").items():
        texts = pa.array(column)
        marked = pc.starts_with(texts, "'")
        if pc.any(marked).as_py():
            originals = pc.if_else(pc.and_(marked, _are_formulas(texts)), pc.utf8_slice_codeunits(texts, 1), texts)
            table[name] = pd.array(originals, str)
    return table


def _are_formulas(texts: pa.Array) -> pa.Array:
    suspects = pc.invert(pc.ascii_is_alnum(pc.utf8_slice_codeunits(texts, 0, 1)))  # far quicker than a pattern
    if not pc.any(suspects).as_py():
        return suspects
    starts_like_formula = pc.match_substring_regex(texts, _STARTS_LIKE_FORMULA)
    return pc.and_not(starts_like_formula, pc.match_substring_regex(texts, _ORDINARY))
