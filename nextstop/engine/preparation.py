"""What `fit`, `sweep` and `backtest` do first: check the spec and the flags, read the log, and choose the protocol."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.layout import layout_of
from datamodules.logs.log import Log
from datamodules.options import Column, DataOptions
from datamodules.reading import read_log
from datamodules.tables.sources import DataSource
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from nextstop.engine.protocol import RunProtocol
from nextstop.output.wandb_runs import check_login
from nextstop.plugins import load_plugins
from nextstop.settings import Settings, parse_flags
from nextstop.specs import Overrides, Spec, load_spec


@dataclass(frozen=True)
class Problem:
    """A spec, the log that it is to be fitted on, and how it will be judged."""

    spec: Spec
    settings: Settings
    log: Log
    protocol: RunProtocol

    def run_section(self) -> dict[str, Any]:
        """The `run` section of the resolved spec. Columns that were recognised are left to be recognised again."""
        column_flags = self.settings.part(DataOptions).model_dump(exclude_defaults=True)
        items = {"items": True} if self.log.has_item_table else {}
        cut = {"cut": self.settings.cut} if self.settings.cut else {}
        return self.protocol.as_settings() | {"folds": self.settings.folds} | cut | column_flags | items

    def description(self, folds: list[Fold]) -> dict[str, Any]:
        """What `metrics.json` says of the goal and the protocol."""
        goal = {"goal": self.log.goal_text, "several_targets": self.log.events.goal.has_sets}
        cuts = [
            {"cut": self.log.time_text(fold.cut), "at_cut": fold.asks_at_cut} for fold in folds if fold.cut is not None
        ]
        return self.protocol.as_settings() | goal | (cuts[0] if cuts else {})


def check_request(
    model: str | Path,
    overrides: Overrides,
    epochs: int | None,
    plugins: Iterable[str | Path],
    flags: Mapping[str, Any],
    items: DataSource | None,
) -> tuple[Spec, Settings]:
    """Loads the plugins and the spec, and checks all that can be checked before the data is read."""
    load_plugins(plugins)
    spec = load_spec(model, overrides)
    if spec.had_items and items is None:
        raise UsageError(f'{model} was fitted with an item table. Pass --items again, or --items "" to do without.')
    if epochs is not None:
        if epochs < 1:
            raise UsageError("--epochs must be at least 1.")
        spec = spec._replace(config=spec.config.with_epochs(epochs))
    settings = parse_flags(Settings, spec.run, flags)
    if settings.metric:
        Metric.parse(settings.metric)
    check_login(settings.wandb)
    return spec, settings


def read_training_log(
    settings: Settings, columns: Mapping[str, Column], data: DataSource | None, items: DataSource | None
) -> Log:
    """Reads the log with these side columns. `items=""` means no item table."""
    if isinstance(items, str) and not items:
        items = None
    return read_log(data, settings.part(DataOptions), columns, items=items)


def read_problem(spec: Spec, settings: Settings, data: DataSource | None, items: DataSource | None) -> Problem:
    """Reads the log and chooses the protocol."""
    columns = spec.config.columns()
    log = read_training_log(settings, columns, data, items)
    protocol = RunProtocol.choose(log, settings)
    events = layout_of(log.events).for_split(log.events, protocol.split, columns)
    return Problem(spec, settings, replace(log, events=events), protocol)
