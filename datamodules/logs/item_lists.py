"""Tells whether a column of text lists several items in a cell. `7 3 12` does, and `New York` does not."""

import pandas as pd

from datamodules.errors import UsageError
from datamodules.options import DataOptions
from datamodules.tables.column_roles import Roles, words_of
from datamodules.tables.nested import LITERAL, split_lists
from datamodules.tables.values import holds_lists, texts
from datamodules.vocabulary import NO_ITEM, Vocabulary

SEPARATORS = ("|", ";", ",", " ")
NO_SEPARATOR = "none"
LIST_WORDS = {"list", "seq", "sequence", "history", "ids", "items"}
_LARGE_NUMBER = r"\d{1,3}([, ]\d{3})*"


def item_separator(head: pd.DataFrame, roles: Roles, options: DataOptions, vocabulary: Vocabulary | None) -> str | None:
    """What parts the items in a cell, or None. `vocabulary` is a run's, if the table holds its queries."""
    column = head[roles.item]
    if not pd.api.types.is_string_dtype(column.dtype) or holds_lists(column):
        return None
    if options.item_separator:
        return {NO_SEPARATOR: None, "space": " "}.get(options.item_separator, options.item_separator)
    cells = texts(column)
    cells = cells[cells != ""]
    if not cells.str.contains(r"[|;, \[]").any():
        return None
    is_named_so = roles.item.endswith(":token_seq") or not LIST_WORDS.isdisjoint(words_of(roles.item)[-1:])
    are_literals = cells.str.fullmatch(LITERAL).all()
    within_literals = "," if cells.str.contains(",").any() else " "
    separator = within_literals if are_literals else _commonest_separator(cells)
    if separator is None:
        return None
    words = split_lists(cells, separator)
    if vocabulary is not None:
        return separator if _known(words.list.flatten(), vocabulary) > _known(cells, vocabulary) else None

    are_codes = texts(words.list.flatten()).str.contains(r"\d").all()
    one_row_each = not head[roles.sequence].astype(str).duplicated().any()
    lengths = words.list.len()
    lengths_vary = lengths.min() < lengths.max()
    if are_literals:
        is_list = is_named_so or one_row_each or lengths_vary
    else:
        is_list = sum([is_named_so, are_codes, one_row_each]) >= 2 or (is_named_so and separator != " ")
    if is_list:
        return separator
    many_are_long = lengths.max() > 3 and (lengths > 1).mean() > 1 / 3
    may_be_baskets = are_codes and lengths_vary and many_are_long and not cells.str.fullmatch(_LARGE_NUMBER).all()
    may_be_histories = one_row_each and len(cells) > 1 and lengths.max() > 2
    if may_be_baskets or may_be_histories or (are_literals and lengths.max() > 1):
        flag = "space" if separator == " " else repr(separator)
        raise UsageError(
            f"Is {cells.iloc[int(lengths.argmax())][:60]!r} in {roles.item!r} one item or several? "
            f"Pass --item-separator {NO_SEPARATOR}, or --item-separator {flag}."
        )
    return None


def _commonest_separator(cells: pd.Series) -> str | None:
    """The first that many cells hold. Spaces come last, as they may only pad another."""
    shares = {mark: cells.str.contains(mark, regex=False).mean() for mark in SEPARATORS}
    return next((mark for mark, share in shares.items() if share > max(shares.values()) / 2), None)


def _known(ids: pd.Series, vocabulary: Vocabulary) -> int:
    return int((vocabulary.encode(texts(ids)) != NO_ITEM).sum())
