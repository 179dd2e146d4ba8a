"""A run's protocol: what is held out, how it is scored, and whether repeats count."""

from typing import Any, Self

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import layout_of, splitter_of
from datamodules.options import Options, SplitName
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import MAX_HELD_OUT
from nextstop.settings import ValidationSettings


class RunProtocol(Options):
    """`ValidationSettings` with every automatic choice made. It is part of each stage's key."""

    split: SplitName
    metric: Metric
    repeats: bool
    seed: int

    @classmethod
    def choose(cls, events: Events, settings: ValidationSettings) -> Self:
        """Fills in the settings that the user left open, from the log and its layout."""
        splitter = splitter_of(events)
        split = settings.split or splitter.default
        if split == "time" and not events.timed:
            raise UsageError("--split time needs a time column. Name it with --time, or use --split last.")
        if events.lengths.max(initial=0) < 2:
            raise UsageError("Too little data: no sequence has two events. Is --sequence the right column?")
        return cls(
            split=split,
            metric=Metric.parse(settings.metric) if settings.metric else layout_of(events).metric,
            repeats=splitter.allows_repeats(split) if settings.repeats == "auto" else settings.repeats == "allow",
            seed=settings.seed,
        )

    def folds(self, events: Events, n_folds: int) -> list[Fold]:
        """The folds on which the run is scored. `n_folds` counts only for the split `folds`."""
        folds = splitter_of(events, self.seed).folds(self.split, n_folds)
        if not all(len(fold.held_out) and len(fold.visible) for fold in folds):
            raise UsageError(
                f"Too little data for --split {self.split}: {len(events):,} events in {events.n_sequences:,} sequences "
                "leave nothing to learn from or to predict. Try another --split."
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


def _usable(fold: Fold) -> Fold:
    if not len(fold.held_out) or fold.visible.lengths.max(initial=0) < 2:
        raise UsageError(
            "Too little data to hold out an inner fold, on which epochs, weights or a ranker are chosen. "
            "Use a larger log, --split last, a single network with --epochs N, or --model transitions."
        )
    return fold
