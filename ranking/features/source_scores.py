"""What the sources make of a candidate."""

import numpy as np

from datamodules.events import Arrays
from ranking.features.registry import Batch, feature


@feature()
def sources(batch: Batch) -> Arrays:
    """Each source's score, rank and relative score of the candidate, and its place in the union of their lists."""
    columns = {"place": batch.candidates.places}
    for name, source in batch.candidates.by_source.items():
        columns |= {f"{name}_{field}": values for field, values in source._asdict().items()}
    return columns


@feature()
def products(batch: Batch) -> Arrays:
    """The mean log-probability under the sources that give probabilities, which are the networks and popularity models:
    alone, against the count, and joined with each other source.

    Trees cannot add columns, so these sums are given to them.
    """
    by_source = batch.candidates.by_source
    probabilistic = [name for name in by_source if batch.sources[name].probabilistic]
    if not probabilistic:
        return {}
    log_probabilities = (np.log(np.nan_to_num(by_source[name].scores) + 1e-7) for name in probabilistic)
    joint = np.mean(list(log_probabilities), axis=0)
    log_counts = np.log1p(batch.counts, dtype=np.float32)
    columns = {"networks": joint, "lift": joint - log_counts, "half_lift": joint - log_counts / 2}
    for name, source in by_source.items():
        if name not in probabilistic:
            columns[f"with_{name}"] = joint + np.log(np.nan_to_num(source.relative) + 0.02) / 2
    return columns
