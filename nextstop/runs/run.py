"""A finished run: load it, recommend with it, evaluate it."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa

from datamodules.errors import UsageError
from datamodules.event_files import read_events
from datamodules.events import Queries
from datamodules.logs.from_lists import queries_from_lists
from datamodules.logs.log import Log
from datamodules.options import DataOptions
from datamodules.reading import read_log
from datamodules.results.id_types import first_exact, restored, type_named, type_of
from datamodules.results.top_lists import TopLists
from datamodules.tables.sources import DataSource, paths_of
from datamodules.tables.table import open_table
from datamodules.tables.values import text_of
from datamodules.utils import disk
from datamodules.utils.arrays import map_arrays
from datamodules.utils.compressed import read_compressed
from datamodules.utils.terminal import say
from datamodules.vocabulary import Vocabulary
from nextstop.parallel.memory import is_out_of_memory
from nextstop.plugins import load_plugins
from nextstop.runs.evaluation import evaluations_of
from nextstop.runs.folder import writing
from nextstop.runs.input_files import files_of
from nextstop.runs.record import (
    DESCRIPTION_FILES,
    FORMAT_1_HASHES,
    FORMAT_1_LISTS,
    HELD_OUT_LISTS,
    HELD_OUT_QUERIES,
    ITEM_TABLE,
    LOG_FILES,
    LOG_FOLDER,
    read_record,
)
from nextstop.runs.requests import (
    Histories,
    ItemList,
    by_id,
    check_fields,
    check_keywords,
    is_log,
    item_mask,
    refuse_table_flags,
    tell_of_short_lists,
    tell_of_unknown_items,
    type_of_listed_items,
    without_times,
)
from nextstop.runs.trained_events import sorted_hashes
from nextstop.settings import MAX_RECOMMENDATIONS, Resources, parse_flags
from nextstop.specs import register_kinds
from zoo.checksums import verify
from zoo.contract import Model
from zoo.devices import using_accelerator
from zoo.store import Store
from zoo.topk import Ranking


def load(path: str | Path, plugins: Iterable[str | Path] = (), accelerator: str | None = None) -> "Run":
    """Opens a run folder. A run of a user's own model needs the same `plugins` that fitted it.

    Its networks go to a GPU if there is one, unless `accelerator` is `cpu`.
    """
    load_plugins(plugins)
    run = Run(Path(path))
    with using_accelerator(parse_flags(Resources, {"accelerator": accelerator}).accelerator):
        _ = run.model  # loads it now, so that damage does not wait for the first query
    return run


class Run:
    """A saved run: a fitted model, with its items and its held-out scores in `metrics`.

    `fit`, `blend` and `load` return one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.temporary_folder: object = None
        """Holds a run that was fitted without `out`. It is deleted with this object."""
        self._item_ids_by_type: dict[pa.DataType | None, pa.Array] = {}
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
        """The model that answers queries, loaded on first use."""
        register_kinds()
        with self._reading():
            model = Store(self.path / "stages").load(self.record.model)
            if len(model.catalogue.counts) != len(self.vocabulary):
                raise ValueError("its model and its list of items do not belong together")
        return model

    @property
    def keeps_log(self) -> bool:
        """A run of format 1 has only hashes of its events, and so has a blend of such runs."""
        has_only_hashes = (self.path / FORMAT_1_HASHES).exists() and not (self.path / LOG_FOLDER).exists()
        return self.record.format > 1 and not has_only_hashes

    @cached_property
    def _item_ids(self) -> pa.Array:
        return pa.chunked_array(self.items["item_id"], pa.large_string()).combine_chunks()

    @cached_property
    def _existing(self) -> np.ndarray | None:
        """Mask of the items that were available by the run's newest event, or None if all were."""
        if "exists" not in self.items or self.items["exists"].all():
            return None
        return self.items["exists"].to_numpy()

    def recommend(self, data: DataSource | Histories | None, k: int = 10, **choices: Any) -> pd.DataFrame:
        """`top_lists` as a frame of `sequence_id, rank, item_id, score`, with ids in the type that they came in."""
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
        check_keywords(flags, "k", "allowed", "excluded")
        if is_log(data):
            log = self.read(data, flags, tell)
            queries = log.queries
            query_ids = log.query_ids
            query_type, item_type = log.sequence_type, log.item_type
        else:
            refuse_table_flags(flags)
            histories = by_id(cast(Histories, data))
            keys = list(histories) if isinstance(data, Mapping | pd.Series) else None
            queries = queries_from_lists(list(histories.values()), self.vocabulary, self.record.events, ids=keys)
            query_type, item_type = type_of(keys or []), type_of_listed_items(histories)
            query_ids = np.array(list(map(str if query_type is None else text_of, histories)), dtype=object)
        ranking = self.rank(queries, k, item_mask(self.vocabulary, allowed, excluded, tell))
        tell_of_unknown_items(queries, tell)
        tell_of_short_lists(ranking.items, k, tell)
        inputs = [path.absolute() for path in (self.path, *(paths_of(data) if is_log(data) else []))]
        inputs += [source.absolute() for source in (allowed, excluded) if isinstance(source, Path)]
        ids = pa.array(query_ids, pa.large_string())
        typed_items = self._typed_item_ids(item_type)
        return TopLists(ids, self._item_ids, *ranking, partial(files_of, inputs), query_type, typed_items)

    def rank(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """The codes and scores of each query's best k items. `recommend`, `evaluate` and the server all call this."""
        if not isinstance(k, int | np.integer) or not 1 <= k <= MAX_RECOMMENDATIONS:
            raise UsageError(f"k must be a whole number from 1 to {MAX_RECOMMENDATIONS:,}.")
        if queries.history.timed and queries.history.schema.clock != self.record.events.clock:
            queries = without_times(queries)  # the model cannot read times of another kind
        check_fields(queries, self.record.needs)
        queries = replace(queries, existing=self._existing)
        depth = min(int(k), max(len(self.vocabulary), queries.history.n_items))
        pieces = map(queries.view, disk.pieces(len(queries), depth))
        return Ranking.join(self.model.top_k(piece, depth, allowed) for piece in pieces)

    def evaluate(
        self,
        data: DataSource | None,
        metric: str | None = None,
        skip_trained: bool = False,
        tell: Callable[[str], None] = say,
        **flags: Any,
    ) -> dict[str, Any]:
        """Scores on the last step or window of each sequence. Targets that it trained on are refused, or left out."""
        (evaluation,) = evaluations_of([self], data, metric, skip_trained, tell, flags)
        counts = evaluation.target_counts()
        scores, _ = evaluation.score(counts)
        return scores | evaluation.description(counts)

    def update(self, data: DataSource | None = None, **options: Any) -> "Run":
        """A new run that also knows these events. `options` are `items`, `out`, `overwrite` and flags of `update`."""
        from nextstop.commands.update import update  # which needs this module

        return update(self.path, data, **options)

    def stored_log(self) -> Log:
        """The events and the item table that the run learned from. Its sequences' ids are not kept."""
        if not self.keeps_log:
            raise UsageError(f"{self.path} is from before runs kept their log. Fit it again on all the events.")
        with self._reading():
            self._verified_log_files()
            events = read_events(self.path / LOG_FOLDER)
        no_ids = np.array([], object)
        log = Log(events, self.vocabulary, no_ids, Queries(events), no_ids, self.record.options, self.metrics["data"])
        table = None
        if (self.path / ITEM_TABLE).exists():
            with open_table(self.path / ITEM_TABLE) as stored:
                table = stored.frame()
        return replace(log, titles=self.items["title"].to_numpy(object), item_table=table)

    def held_out(self) -> tuple[pd.DataFrame, Ranking]:
        """A row for each held-out query, and its top 200. Items are codes: indices into `vocabulary.ids`."""
        if not self.record.folds:
            raise UsageError(f"{self.path} was not validated, so it has no held-out queries.")
        with self._reading():
            lists_file = FORMAT_1_LISTS if self.record.format == 1 else HELD_OUT_LISTS
            verify(self.path, [HELD_OUT_QUERIES, lists_file])
            path = self.path / lists_file
            lists = map_arrays(path) if self.record.format == 1 else read_compressed(path)[0]
            return pd.read_parquet(self.path / HELD_OUT_QUERIES), Ranking(**lists)

    def trained_hashes(self) -> np.ndarray:
        """Sorted hashes of the events that the run learned from."""
        with self._reading():
            self._verified_log_files()
            if not self.keeps_log:
                return map_arrays(self.path / FORMAT_1_HASHES)["marks"]
            return sorted_hashes(read_events(self.path / LOG_FOLDER))

    def copy_log(self, folder: Path) -> None:
        """Copies the log, or the hashes that stand in for it, into the folder of a new run."""
        with self._reading():
            names = self._verified_log_files()
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.path / name, folder / name)

    def item_vectors(self) -> pd.DataFrame:
        """`item_id, vector`: unit vectors of the first network or graph embedding in the run."""
        queue = [self.model]
        while queue:
            model = queue.pop(0)
            vectors = model.item_vectors
            if vectors is not None:
                known = vectors.any(axis=1)
                ids = self._typed_item_ids(None).filter(known).to_pandas()
                return pd.DataFrame({"item_id": ids, "vector": list(vectors[known])})
            queue.extend(model.parts.values())
        raise UsageError(f"{self.record.name} has no item vectors. Networks and graph embeddings do.")

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Copies the run to another folder."""
        with writing(Path(path), overwrite=overwrite) as folder:
            shutil.copytree(self.path, folder, dirs_exist_ok=True)

    def read(
        self, data: DataSource | None, flags: Mapping[str, Any], tell: Callable[[str], None], is_update: bool = False
    ) -> Log:
        """Reads a log with the column flags of the training data. Those in `flags` override them."""
        options = parse_flags(DataOptions, self.record.options.model_dump(), flags)
        remembered = [name for name in DataOptions.model_fields if flags.get(name) is None]
        log = read_log(
            data, options, self.record.columns, vocabulary=self.vocabulary, remembered=remembered, is_update=is_update
        )
        if data is None:
            tell(f"Data: {log.name}")
        for note in log.notes:
            tell(note)
        if not is_update and log.events.timed and self.record.events.clock not in ("none", log.events.schema.clock):
            expected = "dates" if self.record.events.clock == "date" else "plain numbers"
            tell(f"This run's times are {expected}, and these are not. They only order the events.")
        return log

    def _typed_item_ids(self, asked_type: pa.DataType | None) -> pa.Array:
        """The item ids in the type that a query's items came in, or else in that of the training data, or as text."""
        if asked_type not in self._item_ids_by_type:
            id_type = first_exact(self._item_ids, asked_type, type_named(self.record.item_type))
            self._item_ids_by_type[asked_type] = restored(self._item_ids, id_type)
        return self._item_ids_by_type[asked_type]

    def _verified_log_files(self) -> list[str]:
        per_event, per_sequence, *optional = LOG_FILES
        names = [per_event, per_sequence] if self.keeps_log else [FORMAT_1_HASHES]
        names += [name for name in optional if (self.path / name).exists()]
        verify(self.path, names)
        return names

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turns an error in reading the run's files into a `UsageError`."""
        try:
            yield
        except Exception as error:  # each file format's library has exceptions of its own
            if isinstance(error, UsageError | ImportError) or is_out_of_memory(error):
                raise
            message = f"Cannot load the run {self.path}: {error}".rstrip(".")
            raise UsageError(f"{message}. Is it damaged?") from error
