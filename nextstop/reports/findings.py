"""What a finished run, sweep or backtest has to show."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from datamodules.tables.formulas import unescaped
from datamodules.utils.ragged import Ragged
from datamodules.validation.metrics import Metric
from datamodules.vocabulary import NO_ITEM
from nextstop.engine.leaderboard import frozen_name
from nextstop.runs.record import BACKTEST_RESULTS, HELD_OUT_QUERIES, SWEEP_RESULTS, read_versioned
from nextstop.runs.run import Run
from zoo.topk import Ranking

N_SAMPLES = 8
SHOWN_ITEMS = 5
MIN_BUCKET_SIZE = 20
MIN_AGE_GROUP_SIZE = 200
MAX_AGE_GROUPS = 12


@dataclass(frozen=True)
class Findings:
    """The results in the folder of a run, a sweep or a backtest. What the folder does not have is None."""

    name: str
    metrics: dict[str, Any]
    curves: pd.DataFrame | None
    queries: pd.DataFrame | None
    """A row for each held-out query."""
    trials: pd.DataFrame | None = None
    run: Run | None = None
    ranking: Ranking | None = None

    @classmethod
    def of(cls, folder: Path) -> Self:
        name = folder.resolve().name
        curves_file = folder / "logs" / "curves.csv"
        curves = unescaped(pd.read_csv(curves_file)) if curves_file.exists() else None
        if (folder / SWEEP_RESULTS).exists():
            results = read_versioned(folder / SWEEP_RESULTS)
            queries = pd.read_parquet(folder / HELD_OUT_QUERIES)
            trials = unescaped(pd.read_csv(folder / "trials.csv"))
            return cls(name, results, curves, queries, trials)
        if (folder / BACKTEST_RESULTS).exists():
            results = read_versioned(folder / BACKTEST_RESULTS)
            return cls(name, results, curves, pd.read_parquet(folder / HELD_OUT_QUERIES))
        run = Run(folder)
        if not run.record.folds:
            return cls(name, run.metrics, curves, queries=None, run=run)
        queries, ranking = run.held_out()
        return cls(name, run.metrics, curves, queries, run=run, ranking=ranking)

    @property
    def metric(self) -> Metric:
        return Metric.parse(self.metrics["metric"])

    def scores_by(self, column: str) -> pd.DataFrame:
        """Each model's score, with the targets bucketed by a column's value: 0, 1, 2-3, 4-7 and so on."""
        assert self.queries is not None
        models = [name for name, row in self.metrics["leaderboard"].items() if row["role"] in ("model", "baseline")]
        values = Ragged.from_column(self.queries[column])
        ranks = {name: self.ranks(name) for name in models}
        targets = ranks[models[0]]
        _, exponents = np.frexp(values.values if column == "target_count" else values.values[targets.owners])
        sizes = {exponent: len(targets.where(exponents == exponent)) for exponent in np.unique(exponents).tolist()}
        least_size = min(MIN_BUCKET_SIZE, max(sizes.values()))
        scores = {
            f"{_bucket_label(exponent)} (n={size:,})": {
                name: self.metric.gains(own.where(exponents == exponent)).mean() for name, own in ranks.items()
            }
            for exponent, size in sizes.items()
            if size >= least_size
        }
        return pd.DataFrame.from_dict(scores, orient="index")

    def scores_by_age(self) -> tuple[pd.DataFrame, list[int], str]:
        """Each model's score in groups of queries by their time since the cut, the groups' sizes, and the unit."""
        assert self.queries is not None
        rows = self.metrics["leaderboard"]
        frozen = frozen_name(next(iter(rows)))
        names = [name for name, row in rows.items() if row["role"] in ("model", "baseline") or name == frozen]
        ages = self.queries["age"]
        unit, length = "time", 1
        if self.run and self.run.record.events.clock == "date":
            unit, length = ("days", 86_400) if ages.max() > 3 * 86_400 else ("hours", 3600)
        n_groups = np.clip(len(ages) // MIN_AGE_GROUP_SIZE, 1, MAX_AGE_GROUPS)
        groups = (ages.rank(method="min") - 1) * n_groups // len(ages)
        gains = pd.DataFrame({name: self.metric.gains(self.ranks(name)) for name in names}).groupby(groups)
        return gains.mean().set_axis(ages.groupby(groups).median() / length), gains.size().tolist(), unit

    def ranks(self, model: str) -> Ragged:
        """Where a model of the leaderboard ranked each query's targets."""
        assert self.queries is not None
        return Ragged.from_column(self.queries[f"rank:{model}"])

    def item_ids(self, column: str) -> np.ndarray:
        """The raw ids of all the items in a column of a run's held-out queries."""
        assert self.run is not None and self.queries is not None
        return self.run.vocabulary.ids[Ragged.from_column(self.queries[column]).values]

    def exposure(self) -> pd.DataFrame | None:
        """The shares of targets and of recommendations that go to each fifth of the items, commonest first."""
        if self.run is None or self.queries is None or self.ranking is None:
            return None
        counts = self.run.items["events"].to_numpy()
        commonest_first = np.argsort(-counts, kind="stable")
        popularity_rank = np.argsort(commonest_first)
        fifths = popularity_rank * 5 // len(counts)
        shown = self.ranking.items[:, : self.metric.k]
        targets = Ragged.from_column(self.queries["target"]).values
        codes = {"true next items": targets, "recommendations": shown[shown != NO_ITEM]}
        shares = {name: np.bincount(fifths[items], minlength=5) / max(len(items), 1) for name, items in codes.items()}
        return pd.DataFrame(shares, ["commonest fifth", "2nd", "3rd", "4th", "rarest fifth"])

    def samples(self) -> Iterator[dict[str, Any]]:
        """A few held-out queries, drawn with a fixed seed, with their recommendations."""
        if self.run is None or self.queries is None or self.ranking is None:
            return
        ids = self.run.vocabulary.ids
        titles = self.run.items["title"]

        def named(items: Any) -> list[str]:
            return [f"{titles[item]} ({ids[item]})" if titles[item] else ids[item] for item in items if item != NO_ITEM]

        drawn = self.queries.sample(min(N_SAMPLES, len(self.queries)), random_state=0)
        for row, query in drawn.iterrows():
            targets = np.atleast_1d(query["target"])
            hits = np.flatnonzero(np.isin(self.ranking.items[row], targets)) + 1
            yield {
                "id": query["sequence_id"],
                "history": named(query["history"][-SHOWN_ITEMS:]),
                "recommended": named(self.ranking.items[row, :SHOWN_ITEMS]),
                "targets": named(targets[:SHOWN_ITEMS]),
                "more_targets": max(len(targets) - SHOWN_ITEMS, 0),
                "ranks": hits[:SHOWN_ITEMS].tolist(),
            }


def _bucket_label(exponent: int) -> str:
    low = 2**exponent // 2
    high = 2**exponent - 1
    return str(low) if low == high else f"{low}-{high}"
