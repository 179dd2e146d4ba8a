"""Feature screening by the Mean Variance Index (Cui, Li and Zhong, 2015)."""

import numpy as np

from ranking.boosters.training_rows import TrainingRows

MAX_SCREENED_ROWS = 500_000


def screen(rows: TrainingRows, n_kept: int | None) -> tuple[list[str], dict[str, float]]:
    """The columns to learn from, and the indices by which they were chosen. None keeps all that vary."""
    names = sorted(name for name, values in rows.columns.items() if varies(values))
    if n_kept is None:
        return names, {}
    labels = rows.labels[:MAX_SCREENED_ROWS]
    columns = {name: rows.columns[name][:MAX_SCREENED_ROWS] for name in names}
    # Every query has a target, so the index cannot see what a column of the query alone is worth.
    exempt = [name for name in names if not _varies_within(columns[name], rows.starts[:MAX_SCREENED_ROWS])]
    indices = {name: mean_variance_index(columns[name], labels) for name in names if name not in exempt}
    best_first = sorted(indices, key=lambda name: -indices[name])
    return sorted([*exempt, *best_first[:n_kept]]), {name: indices[name] for name in best_first}


def mean_variance_index(values: np.ndarray, labels: np.ndarray) -> float:
    """The sum over classes c of p_c * mean over rows of (F_c(x) - F(x)) ** 2, from one sort.

    F is the empirical distribution of the values, and F_c that within a class. It is 0 only if the two are
    independent. Missing values count as one value above all others.
    """
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    overall = np.cumsum(sizes) / len(values)
    index = 0.0
    for label in np.unique(labels):
        members = groups[labels == label]
        within = np.cumsum(np.bincount(members, minlength=len(sizes))) / len(members)
        class_share = len(members) / len(values)
        squared_distance = float(sizes @ (within - overall) ** 2)
        index += class_share * squared_distance / len(values)
    return index


def varies(values: np.ndarray) -> bool:
    return bool((values != values[0]).any() and not np.isnan(values).all())


def _varies_within(values: np.ndarray, starts: np.ndarray) -> bool:
    """Whether the rows of some query differ. `starts` marks each query's first."""
    query_numbers = np.cumsum(starts) - 1
    return not np.array_equal(values, values[starts][query_numbers], equal_nan=True)
