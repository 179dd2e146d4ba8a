"""Labels, ratings and event types. Every row counts as interest in its item, so they must not go unseen."""

import shlex
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.tables.column_roles import normalised
from datamodules.tables.values import holds_lists, labels

_ACTS = "click clicked like liked positive relevant purchase purchased bought buy converted conversion"
LABELS = frozenset(
    ["label", "labels", "target", "y", "feedback", "response", "outcome", "clk"]
    + [start + act for act in _ACTS.split() for start in ("", "is", "has")]
)
RATINGS = frozenset(["rating", "ratings", "overall", "stars", "starrating", "score", "reviewscore", "bookrating"])
KINDS = ("event", "action", "behavior", "behaviour", "interaction", "activity")
TYPES = frozenset(["type", "btag", *(kind + ending for kind in KINDS for ending in ("", "type", "name"))])
NO_AND_YES = ({"0", "0.0", "-1", "-1.0", "false", "no", "f", "n"}, {"1", "1.0", "true", "yes", "t", "y"})
MOST_COUNTED = 100
MOST_SHOWN = 8


class Feedback:
    """Counts the values of the labels, ratings and event types that nothing uses."""

    def __init__(self, head: pd.DataFrame, used: Iterable[str]) -> None:
        unused = head.loc[:, ~head.columns.duplicated(keep=False)].drop(columns=list(used), errors="ignore")
        names = [name for name in unused if normalised(name) in LABELS | RATINGS | TYPES]
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in names if not holds_lists(unused[name])}

    def add(self, piece: pd.DataFrame) -> None:
        for name, counts in self.counts.items():
            if len(counts) <= MOST_COUNTED:
                codes, distinct = labels(piece[name])
                counts.update(dict(zip(distinct, np.bincount(codes[codes >= 0]).tolist(), strict=True)))

    def conclude(self) -> list[str]:
        """A note on each column. A label of no and yes is an error: its noes would be learned as interest."""
        notes = []
        for name, counts in self.counts.items():
            if normalised(name) not in TYPES:
                _check_no_label(name, counts)
            if len(counts) > 1:
                notes.append(f"{name!r} is not used, so every row counts alike{_listing(counts)}. --where keeps some.")
        return notes


def _check_no_label(name: str, counts: Counter[str]) -> None:
    noes, yeses = ([value for value in counts if value.lower() in words] for words in NO_AND_YES)
    if noes and yeses and len(noes) + len(yeses) == len(counts):
        n_noes = sum(counts[value] for value in noes)
        raise UsageError(
            f"{name!r} looks like a label, and its {n_noes:,} rows of {noes[0]} would count as interest too. "
            f"Pass --where {shlex.quote(name + '=' + yeses[0].removesuffix('.0'))}, "
            f"or --where {shlex.quote(name + '~*')} to keep them."
        )


def _listing(counts: Counter[str]) -> str:
    if len(counts) > MOST_COUNTED:
        return ""
    shown = [f"{value[:40]} ({count:,})" for value, count in counts.most_common(MOST_SHOWN)]
    more = f" and {len(counts) - MOST_SHOWN} more" if len(counts) > MOST_SHOWN else ""
    return f": {', '.join(shown)}{more}"
