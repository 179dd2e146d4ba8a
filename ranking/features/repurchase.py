"""Whether a candidate is due again: the person's habit with it, its own rhythm, its season and the size of baskets."""

import numpy as np

from datamodules.clock import DAY, YEAR
from datamodules.events import Arrays, Events
from datamodules.steps import previous_rows, step_sizes
from ranking.features.archive import Archive
from ranking.features.item_means import ItemMeans
from ranking.features.registry import Batch, feature

STEP_DECAYS = (0.5, 0.85, 0.97)
HALF_LIVES = (2, 10)
"""In median gaps between a sequence's steps."""
SEASON = 30 * DAY


@feature(repeats=True)
def habit(batch: Batch) -> Arrays:
    """The share of the history's steps that hold the candidate, and the share of its events that are repeats."""
    matches = batch.matches
    count = matches.count()
    n_steps = batch.n_steps[:, None]
    columns = {
        "steps": batch.n_steps,
        "share": count / n_steps,
        "share_since_first": count / (matches.greatest(batch.ages) + 1),
        "rebought": batch.archive.derive(_repeat_shares).of_candidates(batch),
    }
    for decay in STEP_DECAYS:
        of_every_step = (1 - decay**n_steps) / (1 - decay)
        columns[f"share_{decay}"] = matches.sum(decay**batch.ages) / of_every_step
    return columns


@feature(times=True, repeats=True)
def rhythm(batch: Batch) -> Arrays:
    """The time since the history last held the candidate, against the person's and the item's usual interval."""
    usual_interval = np.exp(batch.archive.derive(_log_intervals).of_candidates(batch))
    if not batch.timed:
        return {"item_interval": usual_interval}
    history = batch.history
    matches = batch.matches
    # The last event may be long ago, and then the gap from each event to it tells more than that to the query.
    gaps = batch.last_times[history.owners] - history.times
    gap = matches.least(gaps)
    since = gap + batch.pauses[:, None]
    own_interval = _ratio(matches.greatest(gaps) - gap, matches.count() - 1)
    pace = _ratio(gaps[history.first_rows], batch.n_steps - 1)
    columns = {
        "item_interval": usual_interval,
        "own_interval": own_interval,
        "gap": gap,
        "since": since,
        "item_due": _ratio(since, usual_interval),
        "own_due": _ratio(since, own_interval),
        "pace": pace,
        "overdue": _ratio(batch.pauses, pace),
    }
    for half_life in HALF_LIVES:
        columns[f"lately_{half_life}"] = matches.sum(0.5 ** (gaps * batch.archive.period.rate / half_life))
    return columns


@feature(times=True)
def season(batch: Batch) -> Arrays:
    """How the candidate did in the month that followed a year ago, with everyone and in this history."""
    archive = batch.archive
    if archive.events.schema.clock != "date" or archive.period.span < YEAR + SEASON:
        return {}
    then = batch.now - YEAR
    before, at, after = (archive.timeline.before(batch.items, then + shift) for shift in (-SEASON, 0, SEASON))
    columns = {"count": after - at, "rise": (after - at + 1) / (at - before + 1)}
    if batch.timed:
        from_then = batch.history.times - then[batch.history.owners]
        columns["own"] = batch.matches.where((from_then >= -SEASON) & (from_then < 2 * SEASON)).count()
    return columns


@feature()
def baskets(batch: Batch) -> Arrays:
    """The size of the history's steps and of those that hold the candidate, where steps are sets."""
    if not batch.archive.events.goal.steps:
        return {}
    history = batch.history
    sizes = step_sizes(history)
    mean_size = history.lengths / batch.n_steps
    company = batch.archive.derive(_log_step_sizes).of_candidates(batch)
    return {
        "mean_size": mean_size,
        "last_size": sizes[history.last_rows],
        "company": company,
        "fit": company - np.log(mean_size)[:, None],
        "prominence": batch.matches.sum(1 / sizes) / batch.n_steps[:, None],
    }


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _repeat_shares(archive: Archive) -> ItemMeans:
    return ItemMeans.of(archive, archive.events.piecewise(lambda piece: previous_rows(piece) >= 0))


def _log_intervals(archive: Archive) -> ItemMeans:
    def find(events: Events) -> np.ndarray:
        previous = previous_rows(events)
        intervals = (events.times - events.times[previous]).astype(np.float32)
        return np.log(np.where((previous >= 0) & (intervals > 0), intervals, np.nan))

    return ItemMeans.of(archive, archive.events.piecewise(find))


def _log_step_sizes(archive: Archive) -> ItemMeans:
    return ItemMeans.of(archive, archive.events.piecewise(lambda piece: np.log(step_sizes(piece), dtype=np.float32)))
