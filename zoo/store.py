"""Fitted models on disk: a folder a stage, named by its key. A model refers to its parts by their keys."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from safetensors.numpy import load_file

from datamodules.utils.arrays import save_arrays
from datamodules.utils.files import drafting
from zoo.checksums import is_sound, seal, verify
from zoo.config import parse_config
from zoo.contract import Model, State, build
from zoo.topk import Catalogue


class Store:
    """The stages of one run or sweep. A stage is a fitted model, or arrays such as a ranker's training rows."""

    def __init__(self, folder: Path, earlier: Path | None = None) -> None:
        """`earlier` holds the stages of a run that this one replaces."""
        self.folder = folder
        self.earlier = earlier
        self._in_memory: WeakValueDictionary[str, Model] = WeakValueDictionary()

    def __contains__(self, key: str) -> bool:
        return (self.folder / key).is_dir()

    def fetch(self, key: str) -> bool:
        """Whether a stage and its parts are finished and undamaged. What the earlier run has is copied from there.

        Only a wrong checksum deletes a stage. A failure to load, as on a full GPU, does not mean that it is damaged.
        """
        if key not in self and self.earlier and (self.earlier / key).is_dir():
            with self._drafting(key) as folder:
                shutil.copytree(self.earlier / key, folder, dirs_exist_ok=True)
        if key not in self:
            return False
        if key in self._in_memory:
            return True
        sound = is_sound(self.folder / key) and all(map(self.fetch, _parts_of(self.folder / key)))
        if not sound:
            self.delete(key)
        return sound

    def delete(self, key: str) -> None:
        self._in_memory.pop(key, None)
        shutil.rmtree(self.folder / key, ignore_errors=True)

    def state_of(self, key: str) -> State | None:
        """A model's state without loading the model. None for a stage that is no model, or not there."""
        record = _record(self.folder / key)
        return State(**record["facts"]) if record else None

    @contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """A folder that becomes the stage only once it is complete."""
        with self._drafting(key) as folder:
            yield folder
            seal(folder)

    @contextmanager
    def _drafting(self, key: str) -> Iterator[Path]:
        try:
            with drafting(self.folder / key) as draft:
                draft.mkdir()
                yield draft
        except OSError:
            if key not in self:  # otherwise another process finished the same stage first
                raise

    def save(self, model: Model) -> None:
        """Writes a model and its parts, unless they are stored already."""
        self._in_memory[model.key] = model
        if model.key in self:
            return
        for part in model.parts.values():
            self.save(part)
        record = {
            "config": model.config.without_metadata().model_dump(mode="json"),
            "parts": {name: part.key for name, part in model.parts.items()},
            "repeats": model.catalogue.repeats,
            "facts": model.state.model_dump(exclude_none=True),
        }
        with self.writing(model.key) as folder:
            catalogue = {"counts": model.catalogue.counts, "offered": model.catalogue.offered}
            save_arrays(catalogue, folder / "catalogue.safetensors")
            (folder / "model.json").write_text(json.dumps(record, indent=1))
            model.save(folder)

    def load(self, key: str) -> Model:
        """The model with this key, from memory if it is still there, or else from its verified files."""
        model = self._in_memory.get(key)
        if model is not None:
            return model
        if not key.isalnum():
            raise ValueError(f"{key!r} is not the name of a stage")
        folder = self.folder / key
        verify(folder)
        record = json.loads((folder / "model.json").read_text())
        model = build(parse_config(record["config"]))
        model.key = key
        model.state = model.state_type(**record["facts"])
        model.parts = {name: self.load(part) for name, part in record["parts"].items()}
        model.catalogue = Catalogue(**load_file(folder / "catalogue.safetensors"), repeats=record["repeats"])
        model.load(folder)
        self._in_memory[key] = model
        return model

    def keep_only(self, keys: set[str]) -> None:
        """Deletes every stage but these and their parts."""
        kept: set[str] = set()
        pending = keys
        while pending:
            kept |= pending
            parts = {part for key in pending for part in _parts_of(self.folder / key)}
            pending = parts - kept
        for folder in self.folder.iterdir():
            if folder.name not in kept:
                shutil.rmtree(folder)


def _parts_of(stage: Path) -> list[str]:
    return list(_record(stage).get("parts", {}).values())


def _record(stage: Path) -> dict[str, Any]:
    """The contents of a stage's model.json. Empty for a stage that is not a model."""
    path = stage / "model.json"
    return json.loads(path.read_bytes()) if path.exists() else {}
