"""The loop of a backtest: fit before the cut, then answer each period and learn from it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules.events import Events
from datamodules.logs.log import Log
from datamodules.utils import disk
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import summarise
from nextstop.engine.context import FitContext
from nextstop.engine.leaderboard import Leaderboard, Rows, baselines_for
from nextstop.engine.periods import Periods
from nextstop.specs import load_spec
from zoo.budget import Budget, Shares
from zoo.config import ModelConfig
from zoo.contract import Model
from zoo.topk import Ranking


class Replay:
    """The user's models and the simple rules, as they stand at some period. Making it fits them before the cut."""

    def __init__(self, configs: Mapping[str, ModelConfig], log: Log, periods: Periods, context: FitContext) -> None:
        self.log = log
        self.periods = periods
        self.context = context
        self.first = next(iter(configs))
        self.leaderboard = Leaderboard(self.first, context.metric, len(log.vocabulary), "time")
        self.seconds: dict[str, float] = defaultdict(float)
        self.notices: list[str] = []

        events = periods.before_cut()
        rules = [name for name in baselines_for(events, context.repeats) if name not in configs]
        self.roles = dict.fromkeys(configs, "model") | dict.fromkeys(rules, "baseline")
        self.models = self._fit({**configs, **{name: load_spec(name).config for name in rules}}, events)
        self.known_until = periods.cut
        """The models know all the events before this time, and no other."""
        self.never_updated = self.models[self.first]
        self.existing_at_cut = Fold.existing_after(events)
        self.is_launched = events.counts == 0
        """Mask of the items without an event before the cut."""
        self.answered: list[tuple[Ragged, Rows]] = []
        """Each period's targets and top lists."""

    def run(self) -> list[dict[str, Any]]:
        """Fills the leaderboard. Returns each period's start, number of queries, and score for each row."""
        metric = self.context.metric
        results = []
        for index, (start, fold) in enumerate(self.periods.folds()):
            budget = self.context.budget.part(1 / (len(self.periods) - index))
            self._update(f"period-{index + 1}", fold.visible, budget)
            self.known_until = start
            rows = self._answer(fold)
            self.leaderboard.add_fold(self.log, fold, rows)
            self.answered.append((fold.held_out.targets, rows))
            scores = {name: metric.of(ranking.items, fold.held_out.targets) for name, (_, ranking) in rows.items()}
            start_text = self.log.time_text(start).replace(",", "")  # so that charts and tables read it as a number
            results.append({"start": start_text, "queries": len(fold.held_out), "scores": scores})
            self.context.job.listener.report("period", index + 1, {str(metric): scores[self.first]})
        return results

    def finish(self, folder: Path) -> dict[str, Any]:
        """Writes the queries and their lists, and returns the scores over all periods."""
        results = self.leaderboard.finish(folder)
        # To the leaderboard an item is new for one period, in which no model has learned it. Here it stays new.
        targets = Ragged.join(own for own, _ in self.answered)
        is_new = self.is_launched[targets.values]
        if not is_new.any():
            return results
        for name, row in results["leaderboard"].items():
            ranking = Ranking.join([rows[name][1] for _, rows in self.answered])
            row["scores"] |= summarise(ranking.items, targets, self.context.metric, is_new=is_new)
        return results | results["leaderboard"][self.first]["scores"] | {"new_targets": float(is_new.mean())}

    def _fit(self, configs: Mapping[str, ModelConfig], events: Events) -> dict[str, Model]:
        models = {}
        for name, budget in self.context.budget.part(Shares.VALIDATION).for_models(configs):
            with self._timing(f"fit/{name}"):
                # As a refit it finishes an epoch whatever the time limit, since every period counts on it.
                models[name] = self.context.fit(f"fit/{name}", configs[name], events, budget=budget, refit=True)
            if models[name].state.fallback_reason:
                self.notices.append(f"{name}, at the cut: {models[name].state.fallback_reason}")
        return models

    def _update(self, stage: str, events: Events, budget: Budget) -> None:
        """Brings every model up to these events, and deletes the stages that none of them needs any more."""
        is_new = disk.piecewise(lambda times: times >= self.known_until, events.times)
        if not is_new.any():
            return
        for name, own_budget in budget.for_models({name: model.config for name, model in self.models.items()}):
            with self._timing(f"updates/{name}"):
                earlier = self.models[name]
                self.models[name] = self.context.update(f"{stage}/{name}", earlier, events, is_new, own_budget)
        self.context.job.store.keep_only({model.key for model in (self.never_updated, *self.models.values())})

    def _answer(self, fold: Fold) -> Rows:
        queries = fold.held_out.queries
        depth = self.leaderboard.depth
        first, *others = (
            (name, (self.roles[name], model.top_k(queries, depth))) for name, model in self.models.items()
        )
        # A run that is never updated does not hear of the items that came out later, either.
        stale = self.never_updated.top_k(replace(queries, existing=self.existing_at_cut), depth)
        return dict([first, (f"{self.first} (never updated)", ("variant", stale)), *others])

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        started = time.time()
        yield
        self.seconds[step] += time.time() - started
