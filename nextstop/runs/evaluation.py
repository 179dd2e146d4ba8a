"""Scoring runs on the last step or window of each sequence of a later log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.errors import UsageError
from datamodules.layout import splitter_of
from datamodules.logs.log import Log
from datamodules.tables.sources import DataSource
from datamodules.utils import disk
from datamodules.utils.arrays import select
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import CUT_OFFS, Metric, ranks_of, summarise_in_pieces
from datamodules.validation.openings import hold_out, target_rows
from datamodules.validation.splits import last_targets
from datamodules.vocabulary import NO_ITEM
from nextstop.runs.requests import check_keywords
from nextstop.runs.trained_events import was_trained

if TYPE_CHECKING:
    from nextstop.runs.run import Run


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A run with the queries that it is scored on, in its own item codes."""

    run: "Run"
    log: Log
    held_out: HeldOut
    metric: Metric

    def target_counts(self) -> np.ndarray:
        """How many events of each target the run learned from."""
        counts = np.append(self.run.model.catalogue.counts, 0)  # NO_ITEM picks the appended 0
        return disk.taken(counts, self.held_out.targets.values)

    def score(self, target_counts: np.ndarray) -> tuple[dict[str, float], np.ndarray]:
        """Every metric by name, and each query's gain in the chosen one. The counts say which targets are rare."""
        queries, targets = self.held_out.queries, self.held_out.targets
        n_items = len(self.run.vocabulary)
        depth = min(max(*CUT_OFFS, self.metric.k), n_items)
        gains = disk.zeros(len(targets), np.float64)

        def items_of(rows: slice) -> np.ndarray:
            items = self.run.rank(queries.view(rows), depth).items
            gains[rows] = self.metric.gains(ranks_of(items[:, : self.metric.k], targets.take(rows)))
            return items

        return summarise_in_pieces(items_of, depth, targets, self.metric, target_counts, n_items), gains

    def description(self, target_counts: np.ndarray) -> dict[str, Any]:
        """The part of the results other than the scores."""
        return {
            "model": self.run.record.name,
            "data": self.log.name,
            "goal": self.log.goal_text,
            "split": "last",
            "label": "contest" if self.run.metrics["label"] == "contest" else "target-held-out",
            "metric": str(self.metric),
            "repeats": self.run.metrics["repeats"],
            "queries": len(self.held_out),
            "unseen_targets": float((target_counts == 0).mean()),
        }


def evaluations_of(
    runs: Sequence["Run"],
    data: DataSource | None,
    metric: str | None,
    skip_trained: bool,
    tell: Callable[[str], None],
    flags: Mapping[str, Any],
) -> list[Evaluation]:
    """The same queries for each run. A target that any of them trained on is an error, unless `skip_trained`."""
    check_keywords(flags, "metric", "skip_trained")
    messages: list[str] = []

    def tell_once(message: str) -> None:
        if message not in messages:
            messages.append(message)
            tell(message)

    # Each run has its own item codes and side columns, so each reads the data itself.
    readings = [_Reading.of(run, run.read(data, flags, tell_once)) for run in runs]
    chosen = Metric.parse(metric or runs[0].metrics["metric"])
    for other in readings[1:]:
        _check_alike(readings[0], other)
    is_new = ~_trained_queries(readings, skip_trained)
    return [Evaluation(reading.run, reading.log, reading.hold_out(is_new), chosen) for reading in readings]


@dataclass(frozen=True, eq=False)
class _Reading:
    """The data as one run reads it, and where each sequence's last targets begin."""

    run: "Run"
    log: Log
    sequences: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, run: "Run", log: Log) -> "_Reading":
        sequences, positions = last_targets(log.events, splitter_of(log.events).finished)
        if not len(sequences):
            raise UsageError("There is nothing to predict: no sequence has a target after its first step.")
        return cls(run, log, sequences, positions)

    def trained(self) -> np.ndarray:
        """Mask of the queries with a target that the run trained on."""
        events = self.log.events
        rows = target_rows(events, self.sequences, self.positions)
        is_trained = was_trained(self.run.trained_hashes(), self.run.record.events.clock, events, rows.values)
        return np.logical_or.reduceat(is_trained, rows.offsets[:-1])

    def hold_out(self, keep: np.ndarray) -> HeldOut:
        return hold_out(self.log.events, select(self.sequences, keep), select(self.positions, keep))


def _trained_queries(readings: list[_Reading], skip_trained: bool) -> np.ndarray:
    """Mask of the queries with a target that some run trained on. It refuses what may not be left out."""
    masks = [reading.trained() for reading in readings]
    trained = np.logical_or.reduce(masks)
    share = f"{trained.sum():,} of these {len(trained):,} targets"
    if len(readings) == 1:
        scores_file = readings[0].run.path / "metrics.json"
        refusal = f"The run trained on {share}, so no score is given. Its held-out scores are in {scores_file}."
    else:
        paths = [str(reading.run.path) for reading, mask in zip(readings, masks, strict=True) if mask.any()]
        refusal = f"{' or '.join(paths)} trained on {share}, so no score is given."
    if trained.all():
        raise UsageError(refusal)
    if trained.any() and not skip_trained:
        raise UsageError(f"{refusal} Pass --skip-trained to score only the other targets.")
    return trained


def _check_alike(first: _Reading, other: _Reading) -> None:
    both = f"{first.run.path} and {other.run.path}"
    if first.log.events.goal != other.log.events.goal:
        goals = f"{first.log.goal_text}, and {other.log.goal_text}"
        raise UsageError(f"{both} predict different things, so they cannot be compared: {goals}.")
    if not _have_same_events(first.log, other.log):
        raise UsageError(
            f"{both} read different events from this data, so they cannot be compared. "
            "Pass the flags in which they differ, such as --where or --sequence, to read it alike for both."
        )


def _have_same_events(first: Log, other: Log) -> bool:
    """Whether two readings have the same sequences and, as far as their vocabularies tell, the same items."""
    ours, theirs = first.events, other.events
    pairs = [(ours.keys, theirs.keys), (ours.offsets, theirs.offsets), (ours.is_target, theirs.is_target)]
    if not all(np.array_equal(*pair) for pair in pairs):
        return False
    our_codes = first.vocabulary.encode(other.vocabulary.ids)

    def agree(our_items: np.ndarray, their_items: np.ndarray) -> np.ndarray:
        return (their_items == NO_ITEM) | (our_codes[their_items] == our_items)

    return bool(disk.piecewise(agree, ours.items, theirs.items).all())
