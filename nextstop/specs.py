"""From a model's name or YAML file, and overrides, to a typed config."""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

import zoo
from datamodules.errors import UsageError, unknown
from datamodules.tables.text import read_text
from zoo.config import KINDS, ModelConfig, parse_config

SPECS = Path(zoo.__file__).parent / "specs"
CONFIG_MODULES = (
    "zoo.networks.config",
    "zoo.vectors.config",
    "ranking.retrievers.config",
    "ranking.blends.config",
    "ranking.ranker.config",
)
"""Importing one registers the kinds of model that it declares."""
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 100_000, 32

Overrides = Mapping[str, Any] | Sequence[str]


class Spec(NamedTuple):
    name: str
    config: ModelConfig
    run: dict[str, Any]
    """The spec's own defaults for the run's settings."""
    had_items: bool = False
    """It is the config of a run or a sweep that was given `--items`."""


def register_kinds() -> None:
    for module in CONFIG_MODULES:
        importlib.import_module(module)


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SPECS.glob("*.yaml"))}


def descriptions() -> dict[str, str]:
    return {name: yaml.safe_load(path.read_text("utf-8"))["description"] for name, path in built_in().items()}


def load_spec(model: str | Path, overrides: Overrides = ()) -> Spec:
    """`overrides` are `dotted.key=value` texts, or a mapping from dotted keys to values."""
    tree = _Resolver().resolve({"extends": str(model)}, Path())
    tree = _overridden(tree, overrides)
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
    return _parse(_overridden(config.model_dump(mode="json"), overrides))


def dump_spec(config: ModelConfig, run: Mapping[str, Any]) -> str:
    """A spec that needs no other."""
    return yaml.safe_dump({**config.model_dump(mode="json"), "run": dict(run)}, sort_keys=False, allow_unicode=True)


def describe_options(options: Any, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """The dotted key, value and help of every option of a config. The models inside it are only named."""
    fields = {} if isinstance(options, dict) else type(options).model_fields
    for name, value in dict(options).items():
        text = " ".join((fields[name].description or "").split()) if fields else ""
        if isinstance(value, ModelConfig):
            yield prefix + name, f"<{value.kind}>", text
        elif name not in ("search", "description"):
            nested = hasattr(value, "model_dump") or (isinstance(value, dict) and value)
            yield from describe_options(value, f"{prefix}{name}.") if nested else [(prefix + name, value, text)]


class _Resolver:
    """Replaces each `extends` by the spec that it names. YAML aliases can multiply a file, so values are counted."""

    def __init__(self) -> None:
        self.values = 0

    def resolve(self, tree: Any, folder: Path, depth: int = 0, top: bool = True) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise UsageError(f"The spec nests or extends more than {MAX_DEPTH} deep. Does it extend itself?")
        if self.values > MAX_VALUES:
            raise UsageError(f"The spec has more than {MAX_VALUES:,} values.")
        if isinstance(tree, list):
            return [self.resolve(value, folder, depth + 1, False) for value in tree]
        if not isinstance(tree, dict):
            return tree
        own = {key: self.resolve(value, folder, depth + 1, False) for key, value in tree.items() if key != "extends"}
        if "extends" not in tree:
            return own
        path = _locate(str(tree["extends"]), folder)
        base = self.resolve(_read(path), path.parent, depth + 1)
        return _merged(base if top else {key: value for key, value in base.items() if key != "run"}, own)


def _locate(name: str, folder: Path) -> Path:
    specs = built_in()
    if name in specs:
        return specs[name]
    if (folder / name).is_file():
        return folder / name
    if Path(name).suffix.lower() in (".yaml", ".yml"):
        raise UsageError(f"There is no spec file {folder / name}.")
    raise unknown("model", name, specs)


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 2**20} MiB, the limit for a spec.")
    tree = _yaml(read_text(path), str(path))
    if not isinstance(tree, dict):
        raise UsageError(f"{path} is not a spec. A spec is a YAML mapping, such as `extends: sasrec`.")
    return tree


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:  # YAML would let the last one win in silence
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _merged(base: Any, change: Any) -> Any:
    """Mappings merge key by key, except that a model of another kind takes the place of the old one."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if "kind" in change and change["kind"] != base.get("kind"):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}


def _overridden(tree: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_split, overrides):
        head, search, rest = f".{key}".partition(".search.")  # the keys of a search space hold dots themselves
        for name in reversed([*head.split(".")[1:], *(["search", rest] if search else [])]):
            value = {name: value}
        tree = _merged(tree, _Resolver().resolve(value, Path()))
    return tree


def _split(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UsageError(f"Cannot make sense of {override!r}. An override looks like train.learning_rate=0.001.")
    return key.strip(), _yaml(text, f"The override {override!r}")


def _parse(tree: dict[str, Any]) -> ModelConfig:
    register_kinds()
    try:
        return parse_config(tree)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        key = ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise unknown("key", key, _keys_beside(tree, fault["loc"])) from None
        value = "" if isinstance(fault["input"], dict) else f"={fault['input']}"
        raise UsageError(f"{key or 'The spec'}{value}: {fault['msg'].removeprefix('Value error, ')}.") from None
    except ValueError as error:
        raise UsageError(f"The spec is incomplete: {error}") from None


def _keys_beside(tree: Any, place: tuple[int | str, ...]) -> list[str]:
    """The keys that are allowed where a wrong one stands, and those one level down."""
    for index in range(len(place) - 1, -1, -1):
        node = tree
        for name in place[:index]:
            node = node.get(name, {}) if isinstance(node, dict) else {}
        if isinstance(node, dict) and node.get("kind") in KINDS:
            schema = KINDS[node["kind"]].model_json_schema()
            groups = [schema, *schema.get("$defs", {}).values()]
            if index < len(place) - 1:
                return sorted({name for group in groups[1:] for name in group.get("properties", {})})
            inner = {
                name: schema["$defs"][field["$ref"].rpartition("/")[2]]
                for name, field in schema["properties"].items()
                if "$ref" in field
            }
            return [
                *schema["properties"],
                *(f"{name}.{key}" for name, group in inner.items() for key in group["properties"]),
            ]
    return []
