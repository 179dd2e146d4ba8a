"""A spec's search space, as Optuna's distributions."""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from datamodules.errors import UsageError
from zoo.config import ModelConfig, Range

Space = dict[str, BaseDistribution]


def space_of(config: ModelConfig) -> Space:
    """The distribution of each dotted key in the config's `search` section."""
    ranges = {key: limits for key, limits in config.search.items() if limits}
    if not ranges:
        raise UsageError('The spec has no search space. Add one, such as "search.dropout={low: 0.1, high: 0.6}".')
    return {key: _distribution(limits, _value_at(config, key)) for key, limits in ranges.items()}


def defaults_of(config: ModelConfig, space: Space) -> dict[str, Any]:
    """The config's own values, for the keys whose range contains them."""
    values = {key: _value_at(config, key) for key in space}
    return {key: value for key, value in values.items() if _contains(space[key], value)}


def extremes(distribution: BaseDistribution) -> list[Any]:
    """The two bounds of a range, or all the choices."""
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return [distribution.low, distribution.high]
    assert isinstance(distribution, CategoricalDistribution)
    return list(distribution.choices)


def _value_at(config: ModelConfig, key: str) -> Any:
    value: Any = config.model_dump(mode="json")
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _distribution(limits: Range, default: Any) -> BaseDistribution:
    """Integer bounds give an integer distribution, unless the option's own value is a float."""
    if limits.choices:
        return CategoricalDistribution(limits.choices)
    assert limits.low is not None and limits.high is not None
    if isinstance(limits.low, int) and isinstance(limits.high, int) and not isinstance(default, float):
        return IntDistribution(limits.low, limits.high, log=limits.log)
    return FloatDistribution(limits.low, limits.high, log=limits.log)


def _contains(distribution: BaseDistribution, value: Any) -> bool:
    allowed = extremes(distribution)
    if isinstance(distribution, CategoricalDistribution):
        return value in allowed
    return isinstance(value, int | float) and allowed[0] <= value <= allowed[1]
