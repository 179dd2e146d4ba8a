"""The typed form of a spec. Nothing here imports a model: a config only says where its model lives."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from datamodules.errors import unknown
from datamodules.options import Column, Options

KINDS: dict[str, type["ModelConfig"]] = {}

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]


class Range(Options):
    """What a sweep may try for one option: `choices`, or the numbers from `low` to `high`."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    choices: list[bool | int | float | str | None] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.choices:
            return self
        if self.low is None or self.high is None or self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("give `choices`, or `low` <= `high` (above 0 with `log`)")
        return self


class ModelConfig(Options):
    """Base of every model's options. A subclass that gives `kind` a default registers that kind."""

    model: ClassVar[str | type]
    """The class that meets the contract, or its place as `module:Class`."""
    distributed: ClassVar[bool] = False
    """The model trains through Lightning, on as many devices as the run has."""

    kind: str
    description: str = ""
    search: dict[str, Range | None] = Field(default_factory=dict)
    """The sweep's space, by dotted key. Null leaves an inherited key out."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "kind" in _annotated_in(cls):
            KINDS[cls.model_fields["kind"].default] = cls

    @property
    def needs_validation(self) -> bool:
        """Whether something, like the number of epochs, is left to be chosen on held-out queries."""
        return False

    @property
    def reads_past_query(self) -> bool:
        """Whether the model uses what happened after a query, as contests allowed."""
        return any(part.reads_past_query for part in self.parts().values())

    @property
    def uses_networks(self) -> bool:
        return self.distributed or any(part.uses_networks for part in self.parts().values())

    def columns(self) -> dict[str, Column]:
        """The side columns that must be read from the log."""
        return {name: column for part in self.parts().values() for name, column in part.columns().items()}

    def code(self) -> list[Any]:
        """The classes and functions that a fit runs, or their places as `module:Class`."""
        code: list[Any] = [type(self), type(self).model]
        for part in self.parts().values():
            code += part.code()
        return code

    def parts(self) -> dict[str, "ModelConfig"]:
        """The configs directly inside this one, by dotted key."""
        return dict(_parts_in(dict(self), ""))

    def map_parts(self, change: Callable[["ModelConfig"], "ModelConfig"]) -> Self:
        """A copy in which each config directly inside this one is replaced by `change(config)`."""
        return self.model_copy(update=_map_in(dict(self), change))

    def with_epochs(self, epochs: int) -> Self:
        """A copy in which every network trains for exactly this many epochs."""
        return self.map_parts(lambda part: part.with_epochs(epochs))

    def without_metadata(self) -> Self:
        """A copy without descriptions and search spaces, which do not affect a fit."""
        return self.map_parts(ModelConfig.without_metadata).model_copy(update={"description": "", "search": {}})

    def fingerprint(self) -> str:
        """A short hash of the options that affect a fit."""
        options = self.without_metadata().model_dump(mode="json")
        return hashlib.sha256(json.dumps(options).encode()).hexdigest()[:20]


def _annotated_in(cls: type) -> set[str]:
    """The names that a class itself annotates. Their types may not be defined yet, so they are not evaluated."""
    if sys.version_info < (3, 14):
        return set(cls.__annotations__)
    import annotationlib

    return set(annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF))


def parse_config(spec: Any) -> ModelConfig:
    """The config of the kind that a resolved spec names."""
    if isinstance(spec, ModelConfig):
        return spec
    if not isinstance(spec, dict) or "kind" not in spec:
        raise ValueError("a model needs `extends: NAME` or `kind: KIND`")
    if str(spec["kind"]) not in KINDS:
        raise ValueError(f"{unknown('kind', str(spec['kind']), KINDS)} A kind of your own needs --plugin FILE.py.")
    return KINDS[spec["kind"]].model_validate(spec)


Part = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(parse_config)]
"""The type of a field that holds another model's spec."""


def _parts_in(value: Any, key: str) -> Iterator[tuple[str, ModelConfig]]:
    if isinstance(value, ModelConfig):
        yield key, value
    elif isinstance(value, dict | Options):
        for name, inner in dict(value).items():
            yield from _parts_in(inner, f"{key}.{name}" if key else name)


def _map_in(value: Any, change: Callable[[ModelConfig], ModelConfig]) -> Any:
    if isinstance(value, ModelConfig):
        return change(value)
    if isinstance(value, Options):
        return value.model_copy(update=_map_in(dict(value), change))
    if isinstance(value, dict):
        return {name: _map_in(inner, change) for name, inner in value.items()}
    return value
