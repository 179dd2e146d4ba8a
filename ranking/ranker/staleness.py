"""When an update trains a ranker's boosters again. Otherwise it keeps them, and renews only the sources."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from datamodules.events import Events
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import Metric, interval, ranks_of
from datamodules.validation.samples import Sample
from datamodules.validation.time_split import hold_out_new
from ranking.ranker.config import Adjustment
from zoo.contract import Context, Model

if TYPE_CHECKING:
    from ranking.ranker.model import Ranker

MAX_GROWTH = 2
"""Of the log since the boosters were trained. Their features are counts, which drift as it grows."""
N_QUERIES = 1000
MIN_QUERIES = 100


def why_stale(ranker: "Ranker", events: Events, is_new: np.ndarray, context: Context) -> str | None:
    """Why the ranker, which has not seen the new events, should be fitted anew. None if it should not."""
    if len(events) >= MAX_GROWTH * ranker.n_booster_events:
        return "the log has doubled since they were trained"
    if not ranker.boosted:
        return None
    archive = ranker.boosted.pipeline.archive
    if archive.as_in_0_2:
        return "an earlier release trained them"
    if (events.content.keys(), events.goal) != (archive.events.content.keys(), archive.events.goal):
        return "the log has other content or steps than they know"
    if ranker.config.adjustment != Adjustment():  # it asks for something other than accuracy
        return None
    return _loss_to_source(ranker, hold_out_new(events, is_new, Sample(N_QUERIES, context.seed)), context.metric)


def _loss_to_source(ranker: "Ranker", held_out: HeldOut, metric: Metric) -> str | None:
    """Names a source that clearly beats the ranker on these queries."""
    if len(held_out) < MIN_QUERIES:
        return None
    held_out = replace(held_out, queries=held_out.queries.frozen(len(ranker.catalogue.counts)))

    def gains(model: Model) -> np.ndarray:
        return metric.gains(ranks_of(model.top_k(held_out.queries, metric.k).items, held_out.targets))

    own = gains(ranker)
    by_source = {name: gains(source) for name, source in ranker.members().items()}
    best = max(by_source, key=lambda name: by_source[name].mean())
    least_lead, _ = interval(by_source[best] - own)
    if least_lead <= 0:
        return None
    return f"on the new events {best} has {metric} {by_source[best].mean():.4f}, and they have {own.mean():.4f}"
