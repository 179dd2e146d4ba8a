"""Held-out scores of a model, its members and the baselines, gathered fold by fold."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.clock import SECOND
from datamodules.events import Events, Queries
from datamodules.layout import layout_of
from datamodules.logs.log import Log
from datamodules.options import SplitName
from datamodules.utils.compressed import write_compressed
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import (
    CUT_OFFS,
    DEPTH,
    Metric,
    by_sequence,
    interval,
    ranks_of,
    score_interval,
    summarise,
)
from datamodules.validation.samples import sample
from nextstop.runs.record import HELD_OUT_LISTS, HELD_OUT_QUERIES
from ranking.blends.weights import correlation
from zoo.budget import Budget
from zoo.contract import Model
from zoo.topk import Ranking

SAVED_HISTORY_LENGTH = 10
MIN_QUERIES = 2000

Rows = dict[str, tuple[str, Ranking]]
"""The role and the top lists of each row of a leaderboard, by the row's name."""


def baselines_for(events: Events, repeats: bool) -> list[str]:
    """The specs that a leaderboard shows beside the fitted one: the rules that a user might write."""
    applies = {
        "buy_again": repeats,
        "most_bought": repeats and events.goal.has_sets,
        "transitions": True,
        "last_stop": True,
        "trending": events.schema.clock == "date",
        "popularity": True,
    }
    return [name for name in applies if applies[name]]


def frozen_name(name: str) -> str:
    """That of the row for a live model that hears of nothing after the cut."""
    return f"{name}, frozen"


def members_of(model: Model) -> Iterator[tuple[str, Model]]:
    """A model's members at every depth, named by their path, such as `blend/sasrec`."""
    for name, member in model.members().items():
        yield name, member
        for inner_name, inner_member in members_of(member):
            yield f"{name}/{inner_name}", inner_member


def distinct_names(names: list[str]) -> list[str]:
    """The names of a leaderboard's rows, numbered if two are alike."""
    if len(set(names)) == len(names):
        return names
    return [f"{name}-{number}" for number, name in enumerate(names, 1)]


def row_of(role: str, scores: dict[str, float], gains: np.ndarray, first_gains: np.ndarray) -> dict[str, Any]:
    """A row of a leaderboard, from its gains and the first row's on the same queries."""
    return {
        "role": role,
        "scores": scores,
        "interval": score_interval(gains),
        "lead_interval": interval(first_gains - gains),
    }


def sample_within_budget(fold: Fold, models: list[Model], budget: Budget) -> Fold:
    """The fold with as many queries as there is time to rank. `models` are the main model, then the baselines."""
    seconds = budget.seconds
    if not budget.is_limited or len(fold.held_out) <= MIN_QUERIES:
        return fold
    main = models[0]
    to_time = [*models, *dict(members_of(main)).values()]
    if main.prefers():  # it is scored a second time, without its optional fields
        to_time.append(main)
    probe = sample(fold.held_out, MIN_QUERIES // 4)
    for model in to_time:  # a first call loads kernels and builds indexes
        model.top_k(probe.queries.take(slice(1)), 1)
    started = time.time()
    for model in to_time:
        model.top_k(probe.queries, DEPTH)
    affordable = int(len(probe) * seconds / (time.time() - started))
    return replace(fold, held_out=sample(fold.held_out, max(affordable, MIN_QUERIES)))


class Leaderboard:
    """Collects each model's top lists fold by fold, and scores them over all folds."""

    def __init__(self, name: str, metric: Metric, n_items: int, split: SplitName) -> None:
        self.name = name
        """The name of the main model."""
        self.metric = metric
        self.n_items = n_items
        self.split = split
        self.rankings: dict[str, list[Ranking]] = defaultdict(list)
        self.roles: dict[str, str] = {}
        """Of each row: model, variant, member or baseline."""
        self.queries: list[pd.DataFrame] = []
        """A table of the held-out queries for each fold."""
        self.contest_scores: dict[str, dict[str, float]] = {}

    @property
    def depth(self) -> int:
        """How long a list must be for all the scores."""
        return max(*CUT_OFFS, self.metric.k)

    def score_fold(self, log: Log, fold: Fold, model: Model, baselines: Mapping[str, Model]) -> dict[str, float]:
        """Ranks a fold's queries with every model. Returns the main model's scores on this fold."""
        rows = self._rank_with_all(fold.held_out.queries, model, baselines)
        self.add_fold(log, fold, rows)
        _, main_ranking = rows[self.name]
        return self._scores(main_ranking.items, *_targets_in(self.queries[-1]))

    def add_fold(self, log: Log, fold: Fold, rows: Rows) -> None:
        """Adds a fold's queries, with every row's top lists for them."""
        for name, (role, ranking) in rows.items():
            self.add(name, role, ranking)
            self.contest_scores[name] = layout_of(fold.visible).score_fold(ranking.items, fold)
        self.queries.append(_query_table(log, fold, fold_number=len(self.queries) + 1))

    def add(self, name: str, role: str, ranking: Ranking) -> None:
        """Adds one model's top lists for one fold."""
        self.roles[name] = role
        self.rankings[name].append(ranking)

    def finish(self, folder: Path) -> dict[str, Any]:
        """Writes each query's top list and ranks, and returns the scores of the models that ranked every fold."""
        queries = pd.concat(self.queries, ignore_index=True)
        for name in ("target", "target_count"):  # one fold may have single values where another has lists
            queries[name] = Ragged.join(Ragged.from_column(part[name]) for part in self.queries).as_column()
        n_folds = len(self.queries)
        rankings = {name: Ranking.join(parts) for name, parts in self.rankings.items() if len(parts) == n_folds}
        self.rankings.clear()
        targets = Ragged.from_column(queries["target"])
        ranks = {name: ranks_of(ranking.items, targets) for name, ranking in rankings.items()}
        rank_columns = {
            f"rank:{name}": own.with_values(own.values.astype(np.float32)).as_column() for name, own in ranks.items()
        }
        queries.assign(**rank_columns).to_parquet(folder / HELD_OUT_QUERIES, compression="zstd")
        with ThreadPoolExecutor(1) as beside:  # compressing takes as long as scoring, and needs no GIL
            written = beside.submit(write_compressed, rankings[self.name]._asdict(), folder / HELD_OUT_LISTS)
            summary = self._summary(queries, rankings, ranks)
            written.result()
        return summary

    def _summary(self, queries: pd.DataFrame, rankings: dict[str, Ranking], ranks: dict[str, Ragged]) -> dict[str, Any]:
        targets, target_counts = _targets_in(queries)
        sequences, _ = queries["sequence_id"].factorize()
        gains = {name: by_sequence(self.metric.gains(own), sequences) for name, own in ranks.items()}
        rows: dict[str, dict[str, Any]] = {}
        for name, ranking in rankings.items():
            scores = self._scores(ranking.items, targets, target_counts) | self.contest_scores.get(name, {})
            rows[name] = row_of(self.roles[name], scores, gains[name], gains[self.name])
        is_new = self._launched_after_cut(target_counts)
        frozen = rows.get(frozen_name(self.name))
        return {
            **rows[self.name]["scores"],
            "queries": len(targets),
            "unseen_targets": float((target_counts == 0).mean()),
            **({"new_targets": float(is_new.mean())} if is_new.any() else {}),
            **({"live": True, "frozen": frozen["scores"]} if frozen else {}),
            "leaderboard": rows,
            "correlations": self._correlations(rankings),
        }

    def _rank_with_all(self, queries: Queries, model: Model, baselines: Mapping[str, Model]) -> Rows:
        rows = {self.name: ("model", model.top_k(queries, DEPTH))}
        if queries.live and model.reads_live:
            rows[frozen_name(self.name)] = ("variant", model.top_k(replace(queries, live=None), self.depth))
        if model.prefers() and not model.needs():
            rows[f"{self.name} on bare lists of items"] = ("variant", model.top_k(queries.bare(), self.depth))
        members = dict(members_of(model))
        other_baselines = {name: baseline for name, baseline in baselines.items() if members.get(name) is not baseline}
        for role, models in (("member", members), ("baseline", other_baselines)):
            for name, other in models.items():
                unique_name = f"{name} ({role})" if name in rows else name
                rows[unique_name] = (role, other.top_k(queries, self.depth))
        return rows

    def _correlations(self, rankings: dict[str, Ranking]) -> list[list[Any]]:
        """`[name, name, correlation]` for each pair of the main model's direct members."""
        members = [name for name in rankings if self.roles[name] == "member" and "/" not in name]
        pairs = combinations(members, 2)
        return [[first, second, correlation(rankings[first], rankings[second])] for first, second in pairs]

    def _scores(self, items: np.ndarray, targets: Ragged, target_counts: np.ndarray) -> dict[str, float]:
        is_new = self._launched_after_cut(target_counts)
        return summarise(items, targets, self.metric, target_counts, self.n_items, is_new)

    def _launched_after_cut(self, target_counts: np.ndarray) -> np.ndarray:
        """Mask of the targets without an event before their fold's cut. Only the time split has one."""
        return (target_counts == 0) & (self.split == "time")


def _targets_in(queries: pd.DataFrame) -> tuple[Ragged, np.ndarray]:
    """The queries' targets, and each one's number of training events."""
    return Ragged.from_column(queries["target"]), Ragged.from_column(queries["target_count"]).values


def _query_table(log: Log, fold: Fold, fold_number: int) -> pd.DataFrame:
    """A row for each held-out query, with its targets and the end of its history."""
    history = fold.held_out.queries.history
    newest = history.newest(SAVED_HISTORY_LENGTH)
    targets = fold.held_out.targets
    columns = {
        "sequence_id": log.sequence_ids[log.events.keys.searchsorted(newest.keys)],
        "fold": fold_number,
        "target": targets.as_column(),
        "target_count": targets.with_values(fold.visible.counts[targets.values]).as_column(),
        "history_length": history.lengths,
        "history": [newest.items[start:stop] for start, stop in pairwise(newest.offsets.tolist())],
    }
    if fold.cut is not None and fold.held_out.queries.live and fold.held_out.times is not None:
        columns["age"] = (fold.held_out.times - fold.cut) / SECOND
    return pd.DataFrame(columns)
