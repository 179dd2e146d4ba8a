"""What a finished run or sweep has to show."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from datamodules.tables.formulas import unescaped
from datamodules.validation.metrics import Metric
from datamodules.vocabulary import NO_ITEM
from nextstop.runs.record import SWEEP_RESULTS, read_versioned
from nextstop.runs.run import Run
from zoo.topk import Ranking

N_SAMPLES, SHOWN_ITEMS = 8, 5


@dataclass(frozen=True)
class Findings:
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
        path, name = folder / "logs" / "curves.csv", folder.resolve().name
        curves = unescaped(pd.read_csv(path)) if path.exists() else None
        if (folder / SWEEP_RESULTS).exists():
            results = read_versioned(folder / SWEEP_RESULTS)
            queries = pd.read_parquet(folder / "held_out.parquet")
            trials = unescaped(pd.read_csv(folder / "trials.csv"))
            return cls(name, results, curves, queries, trials)
        run = Run(folder)
        queries, ranking = run.held_out() if run.record.folds else (None, None)
        return cls(name, run.metrics, curves, queries, None, run, ranking)

    @property
    def metric(self) -> Metric:
        return Metric.parse(self.metrics["metric"])

    def sliced(self, column: str) -> pd.DataFrame:
        """Each model's score, in a row for each doubling of the column's value."""
        assert self.queries is not None
        models = [name for name, row in self.metrics["leaderboard"].items() if row["role"] in ("model", "baseline")]
        gains = pd.DataFrame({name: self.metric.gains(self.queries[f"rank:{name}"].to_numpy()) for name in models})
        groups = gains.groupby(np.frexp(self.queries[column].to_numpy())[1])
        sizes = groups.size()
        means = groups.mean()[sizes >= min(20, sizes.max())]
        return means.set_axis([f"{_doubling(power)} (n={sizes[power]:,})" for power in means.index])

    def exposure(self) -> pd.DataFrame | None:
        """The shares of targets and of recommendations that go to each fifth of the items, commonest first."""
        if self.run is None or self.queries is None or self.ranking is None:
            return None
        counts, shown = self.run.items["events"].to_numpy(), self.ranking.items[:, : self.metric.k]
        fifths = np.argsort(np.argsort(-counts, kind="stable")) * 5 // len(counts)
        codes = {"true next items": self.queries["target"].to_numpy(), "recommendations": shown[shown != NO_ITEM]}
        shares = {name: np.bincount(fifths[items], minlength=5) / max(len(items), 1) for name, items in codes.items()}
        return pd.DataFrame(shares, ["commonest fifth", "2nd", "3rd", "4th", "rarest fifth"])

    def samples(self) -> Iterator[dict[str, Any]]:
        """Seeded queries, neither the best nor the worst."""
        if self.run is None or self.queries is None or self.ranking is None:
            return
        ids, titles = self.run.vocabulary.ids, self.run.items["title"]

        def named(items: Any) -> list[str]:
            return [f"{titles[item]} ({ids[item]})" if titles[item] else ids[item] for item in items if item != NO_ITEM]

        for row, query in self.queries.sample(min(N_SAMPLES, len(self.queries)), random_state=0).iterrows():
            places = np.flatnonzero(self.ranking.items[row] == query["target"])
            yield {
                "id": query["sequence_id"],
                "history": named(query["history"][-SHOWN_ITEMS:]),
                "recommended": named(self.ranking.items[row, :SHOWN_ITEMS]),
                "target": named([query["target"]])[0],
                "rank": int(places[0]) + 1 if len(places) else None,
            }


def _doubling(power: int) -> str:
    low, high = 2**power // 2, 2**power - 1
    return str(low) if low == high else f"{low}-{high}"
