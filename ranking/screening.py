"""Feature screening by the Mean Variance Index (Cui, Li and Zhong, 2015)."""

import numpy as np


def mean_variance_index(values: np.ndarray, labels: np.ndarray) -> float:
    """The sum over classes c of p_c * mean over rows of (F_c(x) - F(x)) ** 2, from one sort.

    F is the empirical distribution of the values, and F_c that within a class. It is 0 only if the two are
    independent. Missing values count as one value above all others.
    """
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    overall, index = np.cumsum(sizes) / len(values), 0.0
    for label in np.unique(labels):
        members = groups[labels == label]
        within = np.cumsum(np.bincount(members, minlength=len(sizes))) / len(members)
        index += len(members) / len(values) * float(sizes @ (within - overall) ** 2) / len(values)
    return index
