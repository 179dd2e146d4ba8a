"""A finished run: load it, recommend with it, evaluate it."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from safetensors.numpy import load_file

from datamodules.cells import text_of
from datamodules.errors import UsageError
from datamodules.events import Queries
from datamodules.histories import queries_from_lists
from datamodules.log import Log
from datamodules.options import TIME, DataOptions
from datamodules.reading import read_log
from datamodules.splits import hold_out_last
from datamodules.tables import Source
from datamodules.top_lists import TopLists
from datamodules.vocabulary import UNKNOWN, Vocabulary
from nextstop import folder as run_folder
from nextstop.monitor import say
from nextstop.plugins import load_plugins
from nextstop.record import read_record
from nextstop.settings import MOST_RECOMMENDATIONS, parse_flags
from nextstop.specs import register_kinds
from nextstop.trained import was_trained
from zoo.contract import Model
from zoo.metrics import CUT_OFFS, Metric, summarise
from zoo.store import Store
from zoo.topk import Ranking

Histories = Sequence[Any] | Mapping[Any, Sequence[Any]]


def load(path: str | Path, plugins: Iterable[str | Path] = ()) -> "Run":
    """Opens a run folder. A run of a user's own model needs the same `plugins` that fitted it."""
    load_plugins(plugins)
    run = Run(Path(path))
    _ = run.model  # damage shows now, not at the first query
    return run


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.keeps_alive: object = None
        """The temporary folder of a run that was fitted without `out`."""
        with self._reading():
            self.record = read_record(path)
            self.metrics: dict[str, Any] = json.loads((path / "metrics.json").read_bytes())
            self.items = pd.read_parquet(path / "items.parquet")
            self.vocabulary = Vocabulary(self.items["item_id"].to_numpy(dtype=object))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def model(self) -> Model:
        register_kinds()
        with self._reading():
            model = Store(self.path / "stages").load(self.record.model)
            if len(model.catalogue.counts) != len(self.vocabulary):
                raise ValueError("its model and its list of items do not belong together")
        return model

    @cached_property
    def _item_ids(self) -> pa.Array:
        return pa.chunked_array(self.items["item_id"], pa.large_string()).combine_chunks()

    def recommend(self, data: Source | Histories | None, k: int = 10, **choices: Any) -> pd.DataFrame:
        """`top_lists` as a frame of `sequence_id, rank, item_id, score`."""
        return self.top_lists(data, k, **choices).frame()

    def top_lists(
        self,
        data: Source | Histories | None,
        k: int = 10,
        *,
        allowed: Iterable[Any] | None = None,
        excluded: Iterable[Any] | None = None,
        tell: Callable[[str], None] = say,
        **flags: Any,
    ) -> TopLists:
        """The best k items for the end of each sequence, or for a contest folder's queries.

        `data` is a DataFrame or a path; or one list of items, a list of such lists, or a mapping from ids to them.
        """
        if data is None or isinstance(data, str | Path | pd.DataFrame):
            log = self.read(data, flags, tell)
            queries, ids = log.queries, log.query_ids
        else:
            histories = _named(data)
            queries = queries_from_lists(list(histories.values()), self.vocabulary, self.record.events)
            ids = np.array([str(name) for name in histories], dtype=object)
        ranking = self.rank(queries, k, self.mask(allowed, excluded, tell))
        known = queries.history.where(queries.history.items != UNKNOWN)
        if skipped := len(queries.history) - len(known):
            tell(f"Skipped {skipped:,} of {len(queries.history):,} history items, which the run does not know.")
        if empty := np.count_nonzero(known.lengths == 0):
            tell(f"{empty:,} of {len(queries):,} histories hold no known item, and get popular items.")
        return TopLists(pa.array(ids, pa.large_string()), self._item_ids, *ranking)

    def rank(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """Item codes for queries: what `recommend`, `evaluate` and the server all call."""
        if not isinstance(k, int | np.integer) or not 1 <= k <= MOST_RECOMMENDATIONS:
            raise UsageError(f"k must be a whole number from 1 to {MOST_RECOMMENDATIONS:,}.")
        history = queries.history
        if history.timed and history.schema.clock != self.record.events.clock:  # not times that the model can read
            untimed = history.schema.model_copy(update={"clock": "none"})
            history = replace(history, schema=untimed, times=history.positions)
            queries = Queries(history, {name: values for name, values in queries.coming.items() if name != TIME})
        present = {*history.columns, *history.traits, *(f"coming.{name}" for name in queries.coming)}
        if missing := sorted(set(self.record.needs) - present - ({TIME} if history.timed else set())):
            raise UsageError(
                f"This run needs fields that the queries lack: {', '.join(missing)}. Give it data like its training "
                "data, where `coming.` fields stand in a last row of each sequence that has no item."
            )
        return self.model.top_k(queries, min(int(k), len(self.vocabulary)), allowed)

    def mask(
        self, allowed: Iterable[Any] | None, excluded: Iterable[Any] | None, tell: Callable[[str], None] | None = None
    ) -> np.ndarray | None:
        """The items that may be recommended, from lists of raw ids."""
        if allowed is None and excluded is None:
            return None
        mask = np.full(len(self.vocabulary) + 1, allowed is None)  # the spare last place takes unknown ids
        for name, ids in (("allowed", allowed), ("excluded", excluded)):
            if ids is not None:
                texts = [ids] if isinstance(ids, str) else list(map(text_of, ids))
                mask[codes := self.vocabulary.encode(texts)] = name == "allowed"
                if tell and len(lost := np.flatnonzero(codes == UNKNOWN)):
                    tell(
                        f"The run does not know {len(lost):,} of {len(texts):,} {name} ids, such as {texts[lost[0]]!r}."
                    )
        return mask[:-1]

    def evaluate(
        self,
        data: Source | None,
        metric: str | None = None,
        skip_trained: bool = False,
        tell: Callable[[str], None] = say,
        **flags: Any,
    ) -> dict[str, Any]:
        """Scores on the last event of each sequence. Targets that the run trained on are refused, or left out."""
        log, chosen = self.read(data, flags, tell), Metric.parse(metric or self.metrics["metric"])
        sequences, held_out = hold_out_last(log.events)
        if not len(held_out):
            raise UsageError("There is nothing to predict: no sequence has two events.")
        with self._reading():
            marks = load_file(self.path / "trained.safetensors")["marks"]
        trained = was_trained(marks, self.record.events.clock, log.events, log.events.offsets[sequences + 1] - 1)
        if trained.all() or (trained.any() and not skip_trained):
            raise UsageError(
                f"The run trained on {trained.sum():,} of these {len(held_out):,} targets, so no score is given. "
                f"Its held-out scores are in {self.path / 'metrics.json'}."
                + ("" if trained.all() else " Pass --skip-trained to score only the other targets.")
            )
        held_out = held_out.take(np.flatnonzero(~trained))
        items = self.rank(held_out.queries, max(*CUT_OFFS, chosen.k)).items
        counts = np.append(self.model.catalogue.counts, 0)[held_out.targets]
        return {
            **summarise(items, held_out.targets, chosen, counts, len(self.vocabulary)),
            "model": self.record.name,
            "data": log.name,
            "split": "last",
            "label": "contest" if self.metrics["label"] == "contest" else "target-held-out",
            "metric": str(chosen),
            "repeats": self.metrics["repeats"],
            "queries": len(held_out),
            "unseen_targets": float((counts == 0).mean()),
        }

    def held_out(self) -> tuple[pd.DataFrame, Ranking]:
        """A row for each held-out query, and its top 200. Items are codes: places in `vocabulary.ids`."""
        if not self.record.folds:
            raise UsageError(f"{self.path} was fitted with --split none, so it has no held-out queries.")
        with self._reading():
            return pd.read_parquet(self.path / "held_out.parquet"), Ranking(
                **load_file(self.path / "held_out.safetensors")
            )

    def item_vectors(self) -> pd.DataFrame:
        """`item_id, vector`: unit vectors of the first network or graph embedding in the run."""
        models = [self.model]
        for model in models:
            if (vectors := getattr(model, "item_vectors", None)) is not None:
                known = vectors.any(axis=1)
                return pd.DataFrame({"item_id": self.vocabulary.ids[known], "vector": list(vectors[known])})
            models.extend(model.parts.values())
        raise UsageError(f"{self.record.name} has no item vectors. Networks and graph embeddings do.")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        with run_folder.writing(Path(path), overwrite=overwrite) as folder:
            shutil.copytree(self.path, folder, dirs_exist_ok=True)

    def read(self, data: Source | None, flags: Mapping[str, Any], tell: Callable[[str], None]) -> Log:
        """Reads a log as the training data was read, but for the flags given."""
        options = parse_flags(DataOptions, self.record.options.model_dump(), flags)
        log = read_log(data, options, self.record.columns, vocabulary=self.vocabulary)
        for note in [*([f"Data: {log.name}"] if data is None else []), *log.notes]:
            tell(note)
        return log

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (UsageError, MemoryError, ImportError):
            raise
        except Exception as error:  # each file format's library has exceptions of its own
            raise UsageError(f"Cannot load the run {self.path}: {error}".rstrip(".") + ". Is it damaged?") from error


def _named(histories: Histories) -> Mapping[Any, Sequence[Any]]:
    if isinstance(histories, Mapping | pd.Series):
        return dict(histories.items())
    is_single = not len(histories) or np.isscalar(histories[0])
    return dict(enumerate([histories] if is_single else histories))
