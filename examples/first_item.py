"""A ranking feature of your own: add `--plugin examples/first_item.py features.first_item=true` to a ranker's fit."""

from datamodules.events import Arrays
from ranking.features.registry import Batch, feature


@feature()
def first_item(batch: Batch) -> Arrays:
    """Whether the candidate is the sequence's first item, and how many events that item has."""
    first_rows = batch.history.first_rows
    first_items = batch.history.items[first_rows]
    return {"is_first": batch.items == first_items[:, None], "events": batch.history_counts[first_rows]}
