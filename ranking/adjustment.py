"""The popularity adjustment, which trades overall accuracy for accuracy on rarely seen items."""

import numpy as np

from datamodules.kdd_split import NO_PHASE
from ranking.ranker_config import Adjustment
from zoo.metrics import upper_median

BOOSTS = (1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
"""The values of `rare_boost` at which a fit measures the trade."""


def popularity_factors(degrees: np.ndarray, rare: np.ndarray, adjustment: Adjustment) -> np.ndarray:
    """An item without events counts as one with a single event."""
    factors = np.maximum(adjustment.floor, 1 / np.log(degrees.clip(min=1) + 2))
    return np.where(rare, adjustment.rare_boost * factors, factors)


def median_degrees(degrees: np.ndarray, phases: np.ndarray) -> list[float]:
    """The upper median of each column of the targets' degrees, over that phase's own queries if it has any."""
    medians = []
    for phase in [*range(degrees.shape[1] - 1), NO_PHASE]:
        own = degrees[phases == phase, phase] if (phases == phase).any() else degrees[:, phase]
        medians.append(upper_median(own))
    return medians
