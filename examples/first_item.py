"""A ranking feature of your own: add `--plugin examples/first_item.py features.first_item=true` to a ranker's fit."""

from datamodules.events import Arrays
from ranking.features.registry import Batch, feature


@feature()
def first_item(batch: Batch) -> Arrays:
    """Whether the candidate is where the sequence began, and how popular that beginning is."""
    starts = batch.history.first_rows
    return {"is_first": batch.items == batch.history.items[starts, None], "events": batch.history_counts[starts]}
