"""Held-out scores of a model, its members and the baselines, gathered fold by fold."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.events import Fold
from datamodules.layout import layout_of
from datamodules.logs.log import Log
from datamodules.utils.arrays import positions_in, save_arrays
from datamodules.validation.metrics import CUT_OFFS, DEPTH, Metric, interval, ranks_of, score_interval, summarise
from datamodules.validation.splits import sample
from ranking.blends.weights import correlation
from zoo.budget import Budget
from zoo.contract import Model
from zoo.topk import Ranking

BARE = "on bare lists of items"
SHOWN_HISTORY = 10
MIN_QUERIES = 2000


def members_of(model: Model) -> Iterator[tuple[str, Model]]:
    for name, member in model.members().items():
        yield name, member
        yield from ((f"{name}/{inner}", part) for inner, part in members_of(member))


def within_time(fold: Fold, models: list[Model], budget: Budget) -> Fold:
    """The fold with as many of its queries as these models and their members can rank within the budget."""
    seconds = budget.seconds
    if not budget.is_limited or len(fold.held_out) <= MIN_QUERIES:
        return fold
    probe, everyone = sample(fold.held_out, MIN_QUERIES // 4), [*models, *dict(members_of(models[0])).values()]
    if models[0].prefers():
        everyone.append(models[0])
    for model in everyone:  # a first call loads kernels and builds indexes
        model.top_k(probe.queries.take(slice(1)), 1)
    started = time.time()
    for model in everyone:
        model.top_k(probe.queries, DEPTH)
    affordable = int(len(probe) * seconds / (time.time() - started))
    return Fold(fold.visible, sample(fold.held_out, max(affordable, MIN_QUERIES)))


class Leaderboard:
    def __init__(self, name: str, metric: Metric, n_items: int) -> None:
        self.name, self.metric, self.n_items = name, metric, n_items
        self.rankings: dict[str, list[Ranking]] = defaultdict(list)
        self.roles: dict[str, str] = {}
        self.queries: list[pd.DataFrame] = []
        self.contest_scores: dict[str, dict[str, float]] = {}

    def score_fold(self, log: Log, fold: Fold, model: Model, baselines: Mapping[str, Model]) -> dict[str, float]:
        """Ranks a fold's queries with every model. Returns the main model's scores on this fold."""
        queries, depth = fold.held_out.queries, max(*CUT_OFFS, self.metric.k)
        rows = {self.name: ("model", model.top_k(queries, DEPTH))}
        if model.prefers() and not model.needs():
            rows[f"{self.name} {BARE}"] = "variant", model.top_k(queries.bare(), depth)
        members = dict(members_of(model))
        for role, others in (("member", members), ("baseline", baselines)):
            for name, other in others.items():
                if role == "member" or members.get(name) is not other:
                    rows[name if name not in rows else f"{name} ({role})"] = role, other.top_k(queries, depth)
        for name, (role, ranking) in rows.items():
            self.add(name, role, ranking)
            self.contest_scores[name] = layout_of(fold.visible).score_fold(ranking.items, fold)
        shown = queries.history.newest(SHOWN_HISTORY)
        table = {
            "sequence_id": log.sequence_ids[positions_in(log.events.keys, shown.keys)],
            "fold": len(self.queries) + 1,
            "target": fold.held_out.targets,
            "target_count": fold.visible.counts[fold.held_out.targets],
            "history_length": queries.history.lengths,
            "history": np.split(shown.items, shown.offsets[1:-1]),
        }
        self.queries.append(pd.DataFrame(table))
        return self._scores(rows[self.name][1].items, self.queries[-1])

    def add(self, name: str, role: str, ranking: Ranking) -> None:
        self.roles[name] = role
        self.rankings[name].append(ranking)

    def finish(self, folder: Path) -> dict[str, Any]:
        """Writes each query's top list and ranks, and returns the scores."""
        table = pd.concat(self.queries, ignore_index=True)
        whole = {name: Ranking.join(parts) for name, parts in self.rankings.items() if len(parts) == len(self.queries)}
        self.rankings.clear()
        ranks = {name: ranks_of(ranking.items, table["target"].to_numpy()) for name, ranking in whole.items()}
        own = self.metric.gains(ranks[self.name])
        rows = {}
        for name, ranking in whole.items():
            gains = self.metric.gains(ranks[name])
            rows[name] = {
                "role": self.roles[name],
                "scores": self._scores(ranking.items, table) | self.contest_scores.get(name, {}),
                "interval": score_interval(gains),
                "lead_interval": interval(own - gains),
            }
        table.assign(**{f"rank:{name}": rank.astype(np.float32) for name, rank in ranks.items()}).to_parquet(
            folder / "held_out.parquet"
        )
        save_arrays(whole[self.name]._asdict(), folder / "held_out.safetensors")
        members = [name for name in whole if self.roles[name] == "member" and "/" not in name]
        return {
            **self._scores(whole[self.name].items, table),
            **self.contest_scores.get(self.name, {}),
            "queries": len(table),
            "unseen_targets": float((table["target_count"] == 0).mean()),
            "leaderboard": rows,
            "correlations": [[a, b, correlation(whole[a], whole[b])] for a, b in combinations(members, 2)],
        }

    def _scores(self, items: np.ndarray, table: pd.DataFrame) -> dict[str, float]:
        return summarise(items, table["target"].to_numpy(), self.metric, table["target_count"].to_numpy(), self.n_items)
