"""The settings of a run, apart from its model. Each field is a flag of `fit` and a keyword of `nextstop.fit`."""

import builtins
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from datamodules.errors import UsageError, unknown
from datamodules.options import CONDITION_FLAGS, DataOptions, Options, SplitName
from zoo.devices import Accelerator

MAX_RECOMMENDATIONS = 10_000
NOT_FOR_BACKTESTS = ("split", "folds")
"""The settings that a backtest does not take, since it always splits by time."""

AsText = Annotated[str, BeforeValidator(lambda value: value if value is None else str(value))]
"""Python and YAML may give a number or a date."""


class ValidationSettings(Options):
    """How a model is validated."""

    split: SplitName | None = None
    """What is held out. Default: time for a log with dates, folds for Booking.com trips, else last."""
    cut: AsText | None = None
    """The time from which the time split holds out, such as 2024-05-01. Default: where the last tenth begins."""
    folds: int = Field(5, ge=2, le=100)
    """How many folds the split `folds` makes."""
    metric: str | None = None
    """What choices are made by: ndcg, recall, precision, map, hr or mrr @K. Default: ndcg@10, or a contest's."""
    repeats: Literal["auto", "allow", "exclude"] = "auto"
    """Whether to recommend items of the history. auto: if at least 2% of the training events are repeats."""
    seed: int = Field(0, ge=0, lt=2**31)
    """One seed gives one result."""


class Resources(Options):
    """What a fit may use."""

    accelerator: Accelerator = "auto"
    """Where networks compute: cpu, gpu or auto, which takes the GPUs if there are any that work."""
    devices: int | None = Field(None, ge=1, le=256)
    """Train networks on this many GPUs through DDP, or CPU processes if there is none. Default: every GPU."""
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads in all. Default: every core."""
    time_limit: float | None = Field(None, gt=0)
    """Minutes for the whole fit. The best finished model is saved."""
    wandb: Literal["offline", "online"] | None = None
    """Track in Weights & Biases. Without this, nothing leaves the machine."""


class Settings(ValidationSettings, Resources, DataOptions):
    """All the settings of `fit` and `sweep`."""

    def part[Parsed: Options](self, group: builtins.type[Parsed]) -> Parsed:
        """The settings of one group, such as `Resources`."""
        return group(**{name: getattr(self, name) for name in group.model_fields})


def flag_name(field: str) -> str:
    """`time_limit` gives `--time-limit`."""
    return "--" + field.replace("_", "-")


def parse_flags[Parsed: Options](group: type[Parsed], *layers: Mapping[str, Any]) -> Parsed:
    """Merges layers of settings, such as a spec's and then the command line's, and validates the result.

    A later layer wins. None means that a setting was not given, and "" resets it to its default.
    """
    merged = {}
    for layer in layers:
        for name, value in layer.items():
            if name not in group.model_fields:
                raise unknown("setting", str(name), group.model_fields)
            if value is not None:
                merged[name] = value
    given = {name: value for name, value in merged.items() if value not in ("", [""])}
    given |= {name: [given[name]] for name in CONDITION_FLAGS if isinstance(given.get(name), str)}
    try:
        return group(**given)
    except ValidationError as error:
        first = error.errors()[0]
        flag = flag_name(str(first["loc"][0]))
        raise UsageError(f"{flag} {first['input']}: {first['msg']}.") from None
