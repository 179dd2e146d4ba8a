"""Second-order similarities: how strongly two items are joined through a third."""

from typing import NamedTuple

import numpy as np

from datamodules.events import Events
from datamodules.utils.arrays import padded
from datamodules.utils.threads import kernel
from ranking.retrievers.neighbour_table import Neighbours, row_of

MEASURES = ("common", "resource", "adamic_adar", "hub_promoted", "hub_depressed", "leicht")
LINKS_PER_ITEM = 40


class Links(NamedTuple):
    """The graph of each item's strongest neighbours."""

    table: Neighbours
    mutual: np.ndarray
    """Whether each entry's reverse is in the table too."""
    strengths: np.ndarray
    """The sum of each item's weights, but at least the weakest of all weights, as it is a divisor."""

    @classmethod
    def of(cls, neighbours: Neighbours, limit: int = LINKS_PER_ITEM) -> "Links":
        table = neighbours.strongest(limit)
        owners = np.repeat(np.arange(len(table.sizes)), table.sizes)
        strengths = np.bincount(owners, table.weights, len(table.sizes)).clip(min=table.weights.min(initial=1))
        return cls(table, _find_mutual(table), strengths)

    def widened(self, n_items: int) -> "Links":
        """With later items, which have no links."""
        table = self.table
        wider = table._replace(
            starts=padded(table.starts, n_items + 1, table.starts[-1]), sizes=padded(table.sizes, n_items)
        )
        return Links(wider, self.mutual, padded(self.strengths, n_items, 1))

    def measures(self, history: Events, weights: np.ndarray, candidates: np.ndarray) -> dict[str, np.ndarray]:
        """Each measure between the history's items i and a candidate j, in a weighted sum over the history.

        With W the weights, s the strengths, and z every item with links i -> z, z -> i and z -> j:
        `common` sums W_iz W_zj; `resource` divides each term by s_z, and `adamic_adar` by ln(1 + s_z);
        the others divide `common` by min(s_i, s_j), max(s_i, s_j) and s_i s_j.
        """
        sums = np.zeros((*candidates.shape, len(MEASURES)), np.float32)
        _measure(self, history.offsets, history.items, weights, candidates, sums)
        return dict(zip(MEASURES, np.moveaxis(sums, -1, 0), strict=True))


@kernel
def mark(columns: np.ndarray, candidates: np.ndarray, on: bool) -> None:
    """Sets `columns[item]` to each candidate's column if `on`, or else back to -1."""
    for column in range(len(candidates)):
        if candidates[column] >= 0:
            columns[candidates[column]] = column if on else -1


@kernel
def _find_mutual(table: Neighbours) -> np.ndarray:
    mutual = np.zeros(len(table.items), np.bool_)
    for item in range(len(table.sizes)):
        for entry in range(table.starts[item], table.starts[item] + table.sizes[item]):
            for other in row_of(table, table.items[entry])[0]:
                mutual[entry] |= other == item
    return mutual


@kernel
def _measure(
    links: Links,
    offsets: np.ndarray,
    history: np.ndarray,
    weights: np.ndarray,
    candidates: np.ndarray,
    sums: np.ndarray,
) -> None:
    table = links.table
    strengths = links.strengths
    columns = np.full(len(strengths), -1, np.int32)
    for query in range(len(candidates)):
        mark(columns, candidates[query], True)
        for place in range(offsets[query], offsets[query + 1]):
            item = history[place]
            for entry in range(table.starts[item], table.starts[item] + table.sizes[item]):
                if not links.mutual[entry]:
                    continue
                middle = table.items[entry]
                first_weight = weights[place] * table.weights[entry]
                item_strength = strengths[item]
                middle_strength = strengths[middle]
                log_middle_strength = np.log1p(middle_strength)
                ends, second_weights = row_of(table, middle)
                for link in range(len(ends)):
                    end = ends[link]
                    column = columns[end]
                    if column < 0 or end == item:
                        continue
                    path_weight = first_weight * second_weights[link]
                    end_strength = strengths[end]
                    divisors = (  # in the order of MEASURES
                        1.0,
                        middle_strength,
                        log_middle_strength,
                        min(item_strength, end_strength),
                        max(item_strength, end_strength),
                        item_strength * end_strength,
                    )
                    for measure, divisor in enumerate(divisors):
                        sums[query, column, measure] += path_weight / divisor
        mark(columns, candidates[query], False)
