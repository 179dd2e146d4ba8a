"""Tells from a text's first lines what parts its fields, and where its header is."""

import csv
from collections import Counter
from typing import NamedTuple

from datamodules.tables.column_roles import normalised
from datamodules.tables.headers import HEAD_ROWS, Expected

SEPARATORS = ("::", "\t", ";", ",", "|", "\x01")
"""Where two fit equally, the earlier is taken."""


class Dialect(NamedTuple):
    """How a text is cut into a table."""

    separator: str
    header: int | None
    """The header's line, from 0."""


def dialect_of(head: list[str], expected: Expected) -> Dialect | None:
    """The dialect of a text that starts with these lines. None if it is lines of `id item item ...`."""
    filled = [line.replace("'\t", "'") for line in head if line.strip()]  # that tab starts an escaped formula
    separators = [separator for separator in SEPARATORS if any(separator in line for line in filled)]
    by_header = _by_header(head, separators, expected)
    if by_header:
        return by_header

    lone_name = expected.header_among([cells_of(line, "\t") for line in head[:HEAD_ROWS]])
    separator = _by_rows(filled, separators)
    if separator == "\t" and expected.lines and _are_sequences_with_tabs(filled):
        return None
    if separator:
        return Dialect(separator, lone_name)

    spaced_header = expected.header_among([line.split() for line in head[:HEAD_ROWS]])
    if spaced_header is not None and _names_several(head[spaced_header], expected):
        return Dialect(" ", spaced_header)
    if expected.by_number and not (expected.lines and _start_with_own_ids(filled)):
        return Dialect(" ", None)
    return None if expected.lines else Dialect("\t", lone_name)  # without a separator, each line is one field


def cells_of(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _by_header(head: list[str], separators: list[str], expected: Expected) -> Dialect | None:
    """The separator that parts a line into the most expected names."""
    scores = {}
    for separator in separators:
        rows = [cells_of(line, separator) for line in head[:HEAD_ROWS]]
        header = expected.header_among(rows)
        if header is not None and len(rows[header]) > 1:
            scores[Dialect(separator, header)] = (expected.count_in(rows[header]), len(rows[header]))
    return max(scores, key=scores.__getitem__, default=None)


def _by_rows(lines: list[str], separators: list[str]) -> str | None:
    """Of the separators that part most lines: a tab, or else the one that gives the most lines the same width."""
    scores = {}
    for separator in separators:
        widths = [len(cells_of(line, separator)) for line in lines]
        parted = Counter(width for width in widths if width > 1)
        is_within_ids = separator == "::" and len(parted) > 1  # as in lines of `shop::7 shop::12`
        if 2 * parted.total() > len(lines) and not is_within_ids:
            ((usual_width, n_lines),) = parted.most_common(1)
            scores[separator] = (separator == "\t", parted.total(), n_lines, usual_width)
    return max(scores, key=scores.__getitem__, default=None)


def _names_several(line: str, expected: Expected) -> bool:
    """Whether spaces part the names of columns. `Item ID` is one name."""
    return normalised(line) not in expected.names and expected.count_in(line.split()) > 1


def _are_sequences_with_tabs(lines: list[str]) -> bool:
    """Whether a tab parts each id from its items, or every word from the next, and the sequences differ in length."""
    n_tabs = {line.count("\t") for line in lines}
    n_words = {len(line.split()) for line in lines}
    only_tabs = len(n_tabs) > 1 and not any(" " in line.strip() for line in lines)
    return (max(n_tabs) == 1 or only_tabs) and len(n_words) > 1 and _start_with_own_ids(lines)


def _start_with_own_ids(lines: list[str]) -> bool:
    return len({line.split(maxsplit=1)[0] for line in lines}) == len(lines)
