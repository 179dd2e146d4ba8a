"""A spec as a tree of plain values: reading the YAML, resolving `extends`, and applying overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import zoo
from datamodules.errors import UsageError, unknown
from datamodules.tables.text import read_text

SPECS = Path(zoo.__file__).parent / "specs"
MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32

Overrides = Mapping[str, Any] | Sequence[str]


def built_in() -> dict[str, Path]:
    """The file of each built-in model, by name."""
    return {path.stem: path for path in sorted(SPECS.glob("*.yaml"))}


def read_tree(model: str | Path) -> dict[str, Any]:
    """The tree of a built-in model or a spec file, with every `extends` resolved."""
    return _Resolver().resolve({"extends": str(model)}, Path())


def apply_overrides(tree: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """A new tree with the overrides merged in, one after another."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else map(_split_override, overrides)
    for key, value in pairs:
        change = value
        for name in reversed(_split_key(key)):
            change = {name: change}
        tree = _merged(tree, _Resolver().resolve(change, Path()))
    return tree


def _split_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UsageError(f"Cannot make sense of {override!r}. An override looks like train.learning_rate=0.001.")
    return key.strip(), _parse_yaml(text, f"The override {override!r}")


def _split_key(key: str) -> list[str]:
    """The names in a dotted key. What follows `search.` stays whole, as the keys of a search space hold dots."""
    head, search, searched_key = f".{key}".partition(".search.")
    names = head.split(".")[1:]
    if search:
        names += ["search", searched_key]
    return names


class _Resolver:
    """Replaces each `extends` by the spec that it names. YAML aliases can multiply a file, so values are counted."""

    def __init__(self) -> None:
        self.n_values = 0

    def resolve(self, tree: Any, folder: Path, depth: int = 0, keep_run: bool = True) -> Any:
        """Paths are relative to `folder`. A nested model does not inherit the `run` section of what it extends."""
        self.n_values += 1
        if depth > MAX_DEPTH:
            raise UsageError(f"The spec nests or extends more than {MAX_DEPTH} deep. Does it extend itself?")
        if self.n_values > MAX_VALUES:
            raise UsageError(f"The spec has more than {MAX_VALUES:,} values.")
        if isinstance(tree, list):
            return [self.resolve(value, folder, depth + 1, keep_run=False) for value in tree]
        if not isinstance(tree, dict):
            return tree
        own = {}
        for key, value in tree.items():
            if key != "extends":
                own[key] = self.resolve(value, folder, depth + 1, keep_run=False)
        if "extends" not in tree:
            return own
        path = _locate(str(tree["extends"]), folder)
        base = self.resolve(_read(path), path.parent, depth + 1)
        if not keep_run:
            base.pop("run", None)
        return _merged(base, own)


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
    tree = _parse_yaml(read_text(path), str(path))
    if not isinstance(tree, dict):
        raise UsageError(f"{path} is not a spec. A spec is a YAML mapping, such as `extends: sasrec`.")
    return tree


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{source}{line}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _merged(base: Any, change: Any) -> Any:
    """Mappings merge key by key, except that a model of another kind replaces the old one."""
    if not (isinstance(base, dict) and isinstance(change, dict)):
        return change
    if "kind" in change and change["kind"] != base.get("kind"):
        return change
    return base | {key: _merged(base.get(key), value) for key, value in change.items()}
