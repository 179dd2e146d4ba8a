"""A run's protocol: what is held out, how it is scored, and whether repeats count."""

import re
from typing import Any, Self

import pandas as pd
from pydantic import Field

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import layout_of, splitter_of
from datamodules.logs.log import Log
from datamodules.options import DataOptions, Options, SplitName
from datamodules.steps import step_heads
from datamodules.tables.time_scales import NO_TIME
from datamodules.tables.times import read_times
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from datamodules.validation.samples import MAX_HELD_OUT
from datamodules.validation.splits import Splitter
from datamodules.validation.time_split import last_window_start
from nextstop.settings import ValidationSettings


class RunProtocol(Options):
    """`ValidationSettings` with every automatic choice made. It is part of each stage's key."""

    split: SplitName
    metric: Metric
    repeats: bool
    seed: int
    cut: int | None = Field(None, exclude_if=lambda cut: cut is None)  # a stored study knows its protocol as JSON
    """The time of `--cut`."""

    @classmethod
    def choose(cls, log: Log, settings: ValidationSettings) -> Self:
        """Fills in the settings that the user left open, from the log and its layout."""
        events = log.events
        splitter = splitter_of(events)
        split = settings.split or ("time" if settings.cut else splitter.default)
        if split == "time" and not events.timed:
            raise UsageError("--split time needs a time column. Name it with --time, or use --split last.")
        if settings.cut and split != "time":
            raise UsageError(f"--cut is for the time split, and not for --split {split}.")
        _check_targets(splitter)
        if split == "time":
            _check_window(log)
        cut = _read_cut(settings.cut, log) if settings.cut else None
        metric = Metric.parse(settings.metric) if settings.metric else layout_of(events).metric
        if metric.name == "recall" and not events.goal.has_sets:  # with one target they are the same
            metric = Metric("hr", metric.k)
        repeats = splitter.allows_repeats(split, cut) if settings.repeats == "auto" else settings.repeats == "allow"
        return cls(split=split, metric=metric, repeats=repeats, seed=settings.seed, cut=cut)

    def folds(self, events: Events, n_folds: int) -> list[Fold]:
        """The folds on which the run is scored. `n_folds` counts only for the split `folds`."""
        folds = splitter_of(events, self.seed).folds(self.split, n_folds, self.cut)
        if not all(len(fold.held_out) and len(fold.visible) for fold in folds):
            raise UsageError(
                f"Too little data for --split {self.split}: {len(events):,} events in {events.n_sequences:,} sequences "
                f"leave nothing to learn from or to predict. Try another {'--split' if self.cut is None else '--cut'}."
            )
        return folds

    def inner_fold(self, events: Events) -> Fold:
        """A split of the training events, on which epochs and other choices are made."""
        return _usable(splitter_of(events, self.seed).inner_fold(self.split))

    def ranker_fold(self, events: Events, n_wanted: int = 0) -> Fold:
        """A split of the training events with many queries, for a ranker that can use `n_wanted` of them."""
        splitter = layout_of(events).splitter(events, self.seed, max(n_wanted, MAX_HELD_OUT))
        return _usable(splitter.ranker_fold(self.split))

    def as_settings(self) -> dict[str, Any]:
        """The protocol as the values of the command line's flags."""
        repeats = "allow" if self.repeats else "exclude"
        return {"split": self.split, "metric": str(self.metric), "repeats": repeats, "seed": self.seed}


def _check_targets(splitter: Splitter) -> None:
    events = splitter.events
    if events.lengths.max(initial=0) < 2:
        raise UsageError("Too little data: no sequence has two events. Is --sequence the right column?")
    if splitter.openings.counts.any():
        return
    if events.goal.target:
        raise UsageError("Too little data: no target has an earlier step in its sequence. Is --target right?")
    raise UsageError("Too little data: no sequence has two times. --predict event goes by the order of the rows.")


def _check_window(log: Log) -> None:
    """The time split needs events to learn from, and then a whole window."""
    events = log.events
    if events.goal.window is None:
        return
    first, last = events.time_range
    if last_window_start(events) <= first:
        raise UsageError(
            f"--predict {log.options.predict} is too long for a log from {log.time_text(first)} to "
            f"{log.time_text(last)}: nothing before the last window is left to learn from. Choose a shorter one."
        )


def _read_cut(text: str, log: Log) -> int:
    """The time of `--cut`, written as in the log or as an ISO date."""
    events = log.events
    is_iso = re.match(r"\d{4}-\d\d-\d\d", text) is not None
    try:
        times = read_times(pd.Series([text]), DataOptions() if is_iso else log.options)
    except UsageError:  # its message is about a table's cell
        times = None
    if times is None or times.clock != events.schema.clock or times.values[0] == NO_TIME:
        expected = "dates, such as 2024-05-01" if events.schema.clock == "date" else "plain numbers"
        raise UsageError(f"--cut {text} is not like the log's times, which are {expected}.")
    cut = int(times.values[0])
    first, last = int(events.times.min()), int(events.times.max())
    if not first < cut <= last:
        raise UsageError(f"--cut {text} is outside the log, from {log.time_text(first)} to {log.time_text(last)}.")
    if events.goal.window and cut > last_window_start(events):
        raise UsageError(
            f"--cut {text} leaves no whole window of {log.options.predict}: the log ends at {log.time_text(last)}."
        )
    return cut


def _usable(fold: Fold) -> Fold:
    if not len(fold.held_out) or step_heads(fold.visible).lengths.max(initial=0) < 2:
        raise UsageError(
            "Too little data to hold out an inner fold, on which epochs, weights or a ranker are chosen. "
            "Use a larger log, --split last, a single network with --epochs N, or --model transitions."
        )
    return fold
