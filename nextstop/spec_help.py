"""Help with a spec: the list of its options, and the message for one that is invalid."""

from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError

from datamodules.errors import UsageError, unknown
from datamodules.options import help_of
from zoo.config import KINDS, ModelConfig


def describe_options(options: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted key, value and help of every option of a config. The models inside it are only named."""
    meanings = {} if isinstance(options, dict) else help_of(options.__class__)
    for name, value in dict(options).items():
        key = prefix + name
        meaning = meanings.get(name, "")
        is_group = hasattr(value, "model_dump") or (isinstance(value, dict) and value)
        if isinstance(value, ModelConfig):
            yield key, f"<{value.kind}>", meaning
        elif name in ("search", "description"):
            continue
        elif is_group:
            yield from describe_options(value, f"{key}.")
        else:
            yield key, value, meaning


def explain_invalid(tree: dict[str, Any], error: ValidationError) -> UsageError:
    """One message for an invalid spec. An unknown key is reported first, as it often causes the other errors."""
    errors = error.errors()
    unknown_keys = [details for details in errors if details["type"] == "extra_forbidden"]
    first = (unknown_keys or errors)[0]
    key = ".".join(map(str, first["loc"]))
    if unknown_keys:
        return unknown("key", key, _keys_to_suggest(tree, first["loc"]))
    value = "" if isinstance(first["input"], dict) else f"={first['input']}"
    reason = first["msg"].removeprefix("Value error, ")
    return UsageError(f"{key or 'The spec'}{value}: {reason}.")


def _keys_to_suggest(tree: dict[str, Any], location: tuple[int | str, ...]) -> list[str]:
    """Valid keys of the innermost model around the unknown key at `location`."""
    parent = location[:-1]
    for depth in reversed(range(len(location))):
        node = _node_at(tree, location[:depth])
        if isinstance(node, dict) and node.get("kind") in KINDS:
            schema = KINDS[node["kind"]].model_json_schema()
            return _model_keys(schema) if depth == len(parent) else _group_keys(schema)
    return []


def _node_at(tree: dict[str, Any], location: tuple[int | str, ...]) -> Any:
    node: Any = tree
    for name in location:
        node = node.get(name, {}) if isinstance(node, dict) else {}
    return node


def _model_keys(schema: dict[str, Any]) -> list[str]:
    """A model's own keys, and the dotted keys one level down, such as `train.epochs`."""
    keys = list(schema["properties"])
    for name, field in schema["properties"].items():
        if "$ref" in field:
            group_name = field["$ref"].rpartition("/")[2]
            keys += [f"{name}.{key}" for key in schema["$defs"][group_name]["properties"]]
    return keys


def _group_keys(schema: dict[str, Any]) -> list[str]:
    """The keys inside all of a model's option groups, such as `epochs` of `train`."""
    groups = schema.get("$defs", {}).values()
    return sorted({key for group in groups for key in group.get("properties", {})})
