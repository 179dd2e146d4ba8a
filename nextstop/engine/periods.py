"""The periods of a backtest, each of which is a fold of the time split."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.logs.log import Log
from datamodules.tables.time_scales import Times, read_period
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import MIN_SCORED
from datamodules.validation.samples import MAX_HELD_OUT, Sample
from datamodules.validation.time_split import count_queries, events_before, last_window_start, split_by_time
from nextstop.engine.protocol import RunProtocol

MAX_PERIODS = 1000


@dataclass(frozen=True, eq=False)
class Periods:
    """Equal stretches of time from the cut to the log's end. Only those that have queries are kept."""

    events: Events
    cut: int
    asks_at_cut: bool
    """Chosen once, as `fit` would at this cut, so that every period asks the same question."""
    n_queries: dict[tuple[int, int], int]
    """Of each period, by its start and its end."""
    seed: int

    @classmethod
    def of(cls, log: Log, protocol: RunProtocol, every: str) -> Self:
        events = log.events
        length = read_period("--every", every, Times(events.times, events.schema.clock, log.options.time_unit))
        whole = split_by_time(events, Sample(limit=1), protocol.cut)
        assert whole.cut is not None
        cut = whole.cut
        _, last_time = events.time_range
        last_start = last_time if events.goal.window is None else min(last_time, last_window_start(events))
        n_periods = (last_start - cut) // length + 1
        if n_periods > MAX_PERIODS:
            raise UsageError(
                f"--every {every} gives {n_periods:,} periods from {log.time_text(cut)} on, and the limit is "
                f"{MAX_PERIODS:,}. Choose a longer one, or a later --cut."
            )
        spans = [(start, start + length) for start in range(cut, last_start + 1, length)]
        counts = {span: count_queries(events, *span, whole.asks_at_cut) for span in spans}
        if not len(whole.visible) or sum(counts.values()) < MIN_SCORED:
            raise UsageError(
                f"Too little data: a backtest takes events before the cut, {log.time_text(cut)}, and {MIN_SCORED} "
                f"queries after it. There are {len(whole.visible):,} and {sum(counts.values())}. Try another --cut."
            )
        return cls(events, cut, whole.asks_at_cut, {span: n for span, n in counts.items() if n}, protocol.seed)

    def __len__(self) -> int:
        return len(self.n_queries)

    @property
    def share(self) -> float:
        """The share of each period's queries that is scored. It is the same in all, so busy ones keep their weight."""
        return min(MAX_HELD_OUT / sum(self.n_queries.values()), 1.0)

    def before_cut(self) -> Events:
        return events_before(self.events, self.cut)

    def folds(self) -> Iterator[tuple[int, Fold]]:
        """Each period's start and fold. A fold has a copy of the events before it, so one is made at a time."""
        for (start, end), n_queries in self.n_queries.items():
            sample = Sample(math.ceil(self.share * n_queries), self.seed)
            yield start, split_by_time(self.events, sample, start, end, self.asks_at_cut)
