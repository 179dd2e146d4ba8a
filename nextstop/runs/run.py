"""A finished run: load it, recommend with it, evaluate it."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
from safetensors.numpy import load_file

from datamodules.tables.values import is_list, text_of
from datamodules.errors import UsageError, unknown
from datamodules.events import Queries
from datamodules.layout import splitter_of
from datamodules.logs.from_lists import queries_from_lists
from datamodules.items.table import read_item_list
from datamodules.logs.log import Log
from datamodules.options import TIME, DataOptions
from datamodules.reading import read_log
from datamodules.validation.splits import hold_out_last
from datamodules.tables.files import DataSource
from datamodules.results.top_lists import TopLists
from datamodules.vocabulary import NO_ITEM, Vocabulary
from nextstop.runs import folder as run_folder
from nextstop.parallel.memory import is_out_of_memory
from nextstop.output.progress import say
from nextstop.plugins import load_plugins
from nextstop.runs.input_files import files_of
from nextstop.runs.record import DESCRIPTION_FILES, HELD_OUT_FILES, TRAINED_FILE, read_record
from nextstop.settings import MAX_RECOMMENDATIONS, parse_flags
from nextstop.specs import register_kinds
from nextstop.runs.trained_events import was_trained
from zoo.checksums import verify
from zoo.contract import Model
from datamodules.validation.metrics import CUT_OFFS, Metric, summarise
from zoo.store import Store
from zoo.topk import Ranking

Histories = Sequence[Any] | Mapping[Any, Sequence[Any]]
ItemList: TypeAlias = Iterable[Any] | Path | pd.DataFrame | None
"""Item ids, a single one, or a file or a table of them."""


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
            verify(path, DESCRIPTION_FILES)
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

    @cached_property
    def _existing(self) -> np.ndarray | None:
        """Mask of the items that the item table does not date after the run's newest event."""
        return self.items["exists"].to_numpy() if "exists" in self.items and not self.items["exists"].all() else None

    def recommend(self, data: DataSource | Histories | None, k: int = 10, **choices: Any) -> pd.DataFrame:
        """`top_lists` as a frame of `sequence_id, rank, item_id, score`."""
        return self.top_lists(data, k, **choices).frame()

    def top_lists(
        self,
        data: DataSource | Histories | None,
        k: int = 10,
        *,
        allowed: ItemList = None,
        excluded: ItemList = None,
        tell: Callable[[str], None] = say,
        **flags: Any,
    ) -> TopLists:
        """The best k items for the end of each sequence, or for a contest folder's queries.

        `data` is a DataFrame or a path; or one list of items, a list of such lists, or a mapping from ids to them.
        """
        _check_keywords(flags, "k", "allowed", "excluded")
        if data is None or isinstance(data, str | Path | pd.DataFrame):
            log = self.read(data, flags, tell)
            queries, ids = log.queries, log.query_ids
        else:
            for name in (name for name, value in flags.items() if value is not None):
                raise UsageError(f"--{name.replace('_', '-')} says how a table is read, and a list of items is none.")
            histories = _named(data)
            names = list(histories) if isinstance(data, Mapping | pd.Series) else None
            queries = queries_from_lists(list(histories.values()), self.vocabulary, self.record.events, ids=names)
            ids = np.array([str(name) for name in histories], dtype=object)
        ranking = self.rank(queries, k, self.mask(allowed, excluded, tell))
        known = queries.history.where(queries.history.items != NO_ITEM)
        if skipped := len(queries.history) - len(known):
            tell(f"Skipped {skipped:,} of {len(queries.history):,} history items, which the run does not know.")
        if empty := np.count_nonzero(known.lengths == 0):
            tell(f"{empty:,} of {len(queries):,} histories hold no known item, and get popular items.")
        inputs = [Path(source).absolute() for source in (self.path, data) if isinstance(source, str | Path)]
        inputs += [source.absolute() for source in (allowed, excluded) if isinstance(source, Path)]
        return TopLists(pa.array(ids, pa.large_string()), self._item_ids, ranking.items, ranking.scores, partial(files_of, inputs))

    def rank(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """Item codes for queries: what `recommend`, `evaluate` and the server all call."""
        if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_RECOMMENDATIONS:
            raise UsageError(f"k must be a whole number from 1 to {MAX_RECOMMENDATIONS:,}.")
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
        queries = replace(queries, existing=self._existing)
        return self.model.top_k(queries, min(int(k), len(self.vocabulary)), allowed)

    def mask(
        self, allowed: ItemList, excluded: ItemList, tell: Callable[[str], None] | None = None
    ) -> np.ndarray | None:
        """The items that may be recommended, from lists of raw ids."""
        if allowed is None and excluded is None:
            return None
        mask = np.full(len(self.vocabulary) + 1, allowed is None)  # the spare last place takes unknown ids
        for name, ids in (("allowed", allowed), ("excluded", excluded)):
            if ids is not None:
                texts = _ids_in(ids, name)
                mask[codes := self.vocabulary.encode(texts)] = name == "allowed"
                if tell and len(lost := np.flatnonzero(codes == NO_ITEM)):
                    tell(
                        f"The run does not know {len(lost):,} of {len(texts):,} {name} ids, such as {texts[lost[0]]!r}."
                    )
        return mask[:-1]

    def evaluate(
        self,
        data: DataSource | None,
        metric: str | None = None,
        skip_trained: bool = False,
        tell: Callable[[str], None] = say,
        **flags: Any,
    ) -> dict[str, Any]:
        """Scores on the last event of each sequence. Targets that the run trained on are refused, or left out."""
        _check_keywords(flags, "metric", "skip_trained")
        log, chosen = self.read(data, flags, tell), Metric.parse(metric or self.metrics["metric"])
        sequences, held_out = hold_out_last(log.events, splitter_of(log.events).finished)
        if not len(held_out):
            raise UsageError("There is nothing to predict: no sequence has two events.")
        target_rows = log.events.offsets[sequences + 1] - 1
        trained = was_trained(self.trained_hashes(), self.record.events.clock, log.events, target_rows)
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
            raise UsageError(f"{self.path} was not validated, so it has no held-out queries.")
        with self._reading():
            verify(self.path, HELD_OUT_FILES)
            queries, lists = (self.path / name for name in HELD_OUT_FILES)
            return pd.read_parquet(queries), Ranking(**load_file(lists))

    def trained_hashes(self) -> np.ndarray:
        """Sorted hashes of the events that the run learned from."""
        with self._reading():
            verify(self.path, [TRAINED_FILE])
            return load_file(self.path / TRAINED_FILE)["marks"]

    def item_vectors(self) -> pd.DataFrame:
        """`item_id, vector`: unit vectors of the first network or graph embedding in the run."""
        models = [self.model]
        for model in models:
            if (vectors := model.item_vectors) is not None:
                known = vectors.any(axis=1)
                return pd.DataFrame({"item_id": self.vocabulary.ids[known], "vector": list(vectors[known])})
            models.extend(model.parts.values())
        raise UsageError(f"{self.record.name} has no item vectors. Networks and graph embeddings do.")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        with run_folder.writing(Path(path), overwrite=overwrite) as folder:
            shutil.copytree(self.path, folder, dirs_exist_ok=True)

    def read(self, data: DataSource | None, flags: Mapping[str, Any], tell: Callable[[str], None]) -> Log:
        """Reads a log as the training data was read, but for the flags given."""
        options = parse_flags(DataOptions, self.record.options.model_dump(), flags)
        remembered = [name for name in DataOptions.model_fields if flags.get(name) is None]
        log = read_log(data, options, self.record.columns, vocabulary=self.vocabulary, remembered=remembered)
        for note in [*([f"Data: {log.name}"] if data is None else []), *log.notes]:
            tell(note)
        if log.events.timed and self.record.events.clock not in ("none", log.events.schema.clock):
            expected = "dates" if self.record.events.clock == "date" else "plain numbers"
            tell(f"This run's times are {expected}, and these are not. They only order the events.")
        return log

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file format's library has exceptions of its own
            if isinstance(error, UsageError | ImportError) or is_out_of_memory(error):
                raise
            raise UsageError(f"Cannot load the run {self.path}: {error}".rstrip(".") + ". Is it damaged?") from error


def _check_keywords(flags: Mapping[str, Any], *others: str) -> None:
    """`others` are the caller's own keywords, of which a wrong one may be a misspelling."""
    for name in flags.keys() - DataOptions.model_fields.keys():
        raise unknown("keyword", name, [*others, *DataOptions.model_fields])


def _ids_in(given: ItemList, name: str) -> list[str]:
    if isinstance(given, Path | pd.DataFrame):
        return read_item_list(given)
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if isinstance(given, Mapping) or any(is_list(item) or isinstance(item, bool | np.bool_) for item in ids):
        raise UsageError(f"`{name}` takes one list of item ids, for all queries.")
    return list(map(text_of, ids))


def _named(histories: Histories) -> Mapping[Any, Sequence[Any]]:
    if isinstance(histories, Mapping | pd.Series):
        return dict(histories.items())
    is_single = not len(histories) or np.isscalar(histories[0])
    return dict(enumerate([histories] if is_single else histories))
