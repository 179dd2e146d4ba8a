"""Labels, ratings and event types. Every row counts as interest in its item, so they must not go unseen."""

import shlex
from collections import Counter
from collections.abc import Collection

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.logs.marks import TYPES, listing
from datamodules.tables.column_roles import normalised, words_of
from datamodules.tables.values import holds_lists, labels

_LIKES = """y target feedback response outcome clk click clicked like liked positive relevant purchase purchased bought
buy converted conversion recommend recommended read votedup thumbsup"""
_DISLIKES = "dislike disliked hate skip skipped negative returned refunded cancelled canceled"
LIKES = frozenset(start + word for word in _LIKES.split() for start in ("", "is", "has"))
DISLIKES = frozenset(start + word for word in _DISLIKES.split() for start in ("", "is", "has"))
RATINGS = frozenset(["rating", "ratings", "overall", "stars", "starrating", "score", "reviewscore", "bookrating"])
NO_AND_YES = ({"0", "0.0", "-1", "-1.0", "false", "no", "f", "n"}, {"1", "1.0", "true", "yes", "t", "y"})
MOST_COUNTED = 100


class Feedback:
    """Counts the values of the labels, ratings and event types that nothing uses."""

    def __init__(self, head: pd.DataFrame, used: Collection[str], filtered: Collection[str]) -> None:
        """`filtered` has the columns of `--where` and `--target`. A label among them says what counts."""
        unused = [name for name in head.columns.drop_duplicates(keep=False) if name not in [*used, *filtered]]
        names = [name for name in unused if _is_label(name) or normalised(name) in {*RATINGS, *TYPES}]
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in names if not holds_lists(head[name])}
        self.is_settled = any(map(_is_label, filtered))

    def add(self, piece: pd.DataFrame) -> None:
        for name, counts in self.counts.items():
            if len(counts) <= MOST_COUNTED:
                codes, distinct = labels(piece[name])
                counts.update(dict(zip(distinct, np.bincount(codes[codes >= 0]).tolist(), strict=True)))

    def conclude(self) -> list[str]:
        """A note on each column. A label of no and yes is an error: its noes would be learned as interest."""
        notes = []
        for name, counts in self.counts.items():
            if normalised(name) not in TYPES and not self.is_settled:
                _check_no_label(name, counts)
            if len(counts) > 1:
                values = f": {listing(counts)}" if len(counts) <= MOST_COUNTED else ""
                notes.append(f"{name!r} is not used, so every row counts alike{values}. --where keeps some.")
        return notes


def _is_label(name: str) -> bool:
    return normalised(name) in LIKES | DISLIKES or not {"label", "labels"}.isdisjoint(words_of(name))


def _check_no_label(name: str, counts: Counter[str]) -> None:
    noes, yeses = ([value for value in counts if value.lower() in words] for words in NO_AND_YES)
    if noes and yeses and len(noes) + len(yeses) == len(counts):
        wanted, unwanted = (noes, yeses) if normalised(name) in DISLIKES else (yeses, noes)
        n_unwanted = sum(counts[value] for value in unwanted)
        only_wanted = shlex.quote(f"{name}={wanted[0].removesuffix('.0')}")
        raise UsageError(
            f"{name!r} looks like a label, and its {n_unwanted:,} rows of {unwanted[0]} would count as interest too. "
            f"Pass --where {only_wanted}, or --target {only_wanted} to keep them as evidence."
        )
