"""From a model's name or YAML file, and overrides, to a typed config."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from datamodules.errors import UsageError
from nextstop.spec_help import explain_invalid
from nextstop.spec_yaml import Overrides, apply_overrides, built_in, read_tree
from zoo.config import ModelConfig, parse_config

CONFIG_MODULES = (
    "zoo.networks.config",
    "zoo.vectors.config",
    "ranking.retrievers.config",
    "ranking.blends.config",
    "ranking.ranker.config",
)
"""Importing one registers the kinds of model that it declares."""


class Spec(NamedTuple):
    """A model's config, with the name and the run settings that its YAML file gives it."""

    name: str
    config: ModelConfig
    run: dict[str, Any]
    """The spec's own defaults for the run's settings."""
    had_items: bool = False
    """Whether this is the saved config of a run or a sweep that was given `--items`."""


def register_kinds() -> None:
    """Makes the built-in kinds of model known to `parse_config`."""
    for module in CONFIG_MODULES:
        importlib.import_module(module)


def descriptions() -> dict[str, str]:
    """The one-line description of each built-in model, by name."""
    return {name: yaml.safe_load(path.read_text("utf-8"))["description"] for name, path in built_in().items()}


def load_spec(model: str | Path, overrides: Overrides = ()) -> Spec:
    """Loads a built-in model by name, or a YAML file.

    `overrides` are `dotted.key=value` texts, or a mapping from dotted keys to values.
    """
    tree = apply_overrides(read_tree(model), overrides)
    run = tree.pop("run", None) or {}
    if not isinstance(run, dict):
        raise UsageError("`run` in a spec must be a mapping of settings, such as {split: last}.")
    path = Path(model)
    name = path.resolve().parent.name if path.name == "config.yaml" else path.stem
    had_items = run.pop("items", False)
    if not isinstance(had_items, bool):
        raise UsageError("`run.items` in a spec is true or false. Name the item table with --items.")
    return Spec(name, _parse(tree), run, had_items)


def with_overrides(config: ModelConfig, overrides: Overrides) -> ModelConfig:
    return _parse(apply_overrides(config.model_dump(mode="json"), overrides))


def dump_spec(config: ModelConfig, run: Mapping[str, Any]) -> str:
    """The YAML of a complete spec, without `extends`."""
    return yaml.safe_dump({**config.model_dump(mode="json"), "run": dict(run)}, sort_keys=False, allow_unicode=True)


def _parse(tree: dict[str, Any]) -> ModelConfig:
    register_kinds()
    try:
        return parse_config(tree)
    except ValidationError as error:
        raise explain_invalid(tree, error) from None
    except ValueError as error:
        raise UsageError(f"The spec is incomplete: {error}") from None
