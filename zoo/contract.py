"""The contract that every model meets, and the context that a fit is handed."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from safetensors.numpy import load_file

from datamodules.events import Arrays, Events, Queries
from datamodules.utils import disk
from datamodules.utils.arrays import save_arrays
from datamodules.validation.folds import Fold, HeldOut
from datamodules.validation.metrics import Metric
from datamodules.vocabulary import NO_ITEM
from zoo.budget import Budget
from zoo.config import ModelConfig
from zoo.topk import Catalogue, Ranking

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule, LightningModule


CELLS_PER_CHUNK = 2**21


class Context(Protocol):
    """What a fit may ask of the run around it. Devices, caching, resuming and tracking are all behind it."""

    @property
    def seed(self) -> int: ...

    @property
    def metric(self) -> Metric:
        """The metric by which epochs, weights and fallbacks are chosen."""

    @property
    def repeats(self) -> bool:
        """Whether an item of a query's history may be recommended to it."""

    @property
    def validation(self) -> HeldOut | None:
        """Queries held out of this fit's events, to make choices on. A config that `needs_validation` gets them."""

    @property
    def budget(self) -> Budget:
        """The time that this fit may take."""

    def ranker_fold(self, events: Events, n_wanted: int = 0) -> Fold:
        """An inner split of the events, made like the run's own, with many queries to train a ranker on.

        Of very many it gives a sample, which is never smaller than `n_wanted`.
        """

    def fit(
        self,
        name: str,
        config: ModelConfig,
        events: Events,
        *,
        validation: HeldOut | None = None,
        seed: int | None = None,
        budget: Budget | None = None,
        refit: bool = False,
    ) -> "Model":
        """A child model, fitted or found among the finished stages. The seed and the budget default to this fit's.

        A config that needs validation and is given none is tuned on an inner fold, then refitted on all `events`.
        If its time does not last for one epoch, it raises `OutOfTime`. A `refit` never does: what follows counts on it.
        """

    def update(
        self, name: str, earlier: "Model", events: Events, is_new: np.ndarray, budget: Budget | None = None
    ) -> "Model":
        """A child model: `earlier`, brought up to date with these events. `Model.update` describes the arguments."""

    def remember(
        self, name: str, inputs: list[str], compute: Callable[[], tuple[Arrays, bool]], keep: bool = True
    ) -> Arrays:
        """The arrays of a stage that is not a model, computed once for these fingerprints of its inputs.

        `compute` also says whether they are whole. Those that the deadline cut short are not kept.
        Without `keep`, the others last only until the command has finished.
        """

    def train(self, module: "LightningModule", data: "LightningDataModule", **options: Any) -> float:
        """Trains on this fit's devices, from its checkpoint if there is one. `options` are for Lightning's Trainer.

        With the option `least_steps`, so many steps stand for a longer first epoch in the rules of the time limit.
        Returns the share of the planned steps that there was time for.
        """

    def report(self, step: int, values: Mapping[str, float]) -> None:
        """One point of this fit's curves. The key `score` is the metric on `validation`, which a sweep prunes by."""

    def progress(self, done: int, total: int) -> None:
        """Updates this fit's progress display."""

    def say(self, message: str) -> None:
        """Tells the user something that they should know."""


class State(BaseModel):
    """What a fit found out, beside its arrays. It is saved with the model, and shown as `facts` in a run's metrics.

    A model with more to remember subclasses it, gives every field a default, and names it as its `state_type`.
    """

    model_config = ConfigDict(defer_build=True)

    seconds: float = 0.0
    own_seconds: dict[str, float] = Field(default_factory=dict)
    """Of the fit's own steps, by name."""
    completed: float = 1.0
    """The share of the planned training that there was time for."""
    fallback: str | None = None
    """The part that answers in this model's place."""
    fallback_reason: str | None = None


class Model[Config: ModelConfig](ABC):
    """Fit on events, rank the catalogue or given candidates, save and load.

    A subclass supplies `_fit`, `_top_k` and `_score`. It is handed queries in chunks, without the items that
    are outside its catalogue, and never an empty history, unless it `reads_live`.
    """

    learned: ClassVar[tuple[str, ...]] = ()
    """The attributes, all arrays, that `save` and `load` carry."""
    probabilistic: bool = False
    """Whether scores are probabilities of being the next item."""
    floor: float = 0.0
    """The score of an item about which the model has nothing to say."""
    reads_unseen: bool = False
    """Whether histories keep the items that this model never saw, with NO_ITEM for those outside the vocabulary."""
    reads_live: bool = False
    """Whether it reads `Queries.live`. It is then also handed empty histories, and items that came after its fit."""
    state_type: ClassVar[type[State]] = State
    item_vectors: np.ndarray | None = None
    """A unit row for each item code, or zeros, if the model places items in a space."""

    catalogue: Catalogue
    key: str
    """The name of this model among a run's stages."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.parts: dict[str, Model] = {}
        """Fitted models inside this one. They are saved and loaded beside it."""
        self.state = self.state_type()

    def fit(self, events: Events, context: Context) -> None:
        """Call `context.fit` instead, which also stores the model."""
        self.catalogue = Catalogue.of(events, context.repeats)
        self._fit(events, context)

    def update(self, earlier: Self, events: Events, is_new: np.ndarray, context: Context) -> None:
        """Like `fit`, given an earlier model that was fitted on the events outside the mask `is_new`.

        Item codes keep their meaning, and there may be more of them. `earlier` must be left as it is.
        By default this is a fit with the earlier one's choices, so counts are exact. Call `context.update` instead.
        """
        self.config = cast(Config, earlier.refit_config())
        self.fit(events, context)

    def top_k(self, queries: Queries, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """Each query's best k items, within the mask `allowed`. Popular items complete a short list."""
        queries = self._readable(queries)
        catalogue = self.catalogue.offered_to(queries).only(allowed)
        ranking = Ranking.empty(len(queries), k)
        for rows, chunk in self._chunks(queries, k):
            ranking.items[rows], ranking.scores[rows] = self._top_k(chunk, k, catalogue)
        fitted = self.catalogue.only(queries.existing).only(allowed) if queries.live else catalogue
        fitted.widened(queries.history.n_items).fill(queries.history, ranking, self.floor)
        return ranking

    def score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        """float32 scores of a row of candidates a query, on the scale of `top_k`. NO_ITEM scores -inf."""
        scores = np.full(candidates.shape, self.floor, np.float32)
        queries = self._readable(queries)
        is_later = candidates >= max(queries.history.n_items, len(self.catalogue.counts))
        known = np.where(is_later, np.int32(NO_ITEM), candidates) if is_later.any() else candidates
        for rows, chunk in self._chunks(queries, candidates.shape[1]):
            scores[rows] = self._score(chunk, known[rows])
        scores[is_later] = self.floor
        scores[candidates == NO_ITEM] = -np.inf
        return scores

    def refit_config(self) -> ModelConfig:
        """The config with the choices of this fit written in, for a refit on more events."""
        return self.config

    def needs(self) -> set[str]:
        """The fields that a query must carry: columns of its history, and `coming.COLUMN` for its coming event."""
        return {field for part in self.parts.values() for field in part.needs()}

    def prefers(self) -> set[str]:
        """The fields that the model uses where a query has them, and does without elsewhere."""
        return {field for part in self.parts.values() for field in part.prefers()}

    def members(self) -> dict[str, "Model"]:
        """The parts that are scored beside this model in a fit's table."""
        return {}

    def save(self, folder: Path) -> None:
        """Writes what `load` reads. The config, the catalogue, the state and the parts are saved by the store."""
        save_arrays({name: getattr(self, name) for name in self.learned}, folder / "learned.safetensors")

    def load(self, folder: Path) -> None:
        """Called once `catalogue`, `parts` and `state` are back in place."""
        arrays = load_file(folder / "learned.safetensors")
        for name in self.learned:
            setattr(self, name, arrays[name])

    @abstractmethod
    def _fit(self, events: Events, context: Context) -> None:
        """Learns from the events. `self.catalogue` is set already."""

    @abstractmethod
    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        """Each query's best k items. It should end in `catalogue.best`, which filters and breaks ties."""

    @abstractmethod
    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        """A score for each candidate of each query's row. Those of the padding are ignored."""

    def _readable(self, queries: Queries) -> Queries:
        return queries if self.reads_live and queries.live else queries.frozen(len(self.catalogue.counts))

    def _chunks(self, queries: Queries, width: int) -> Iterator[tuple[np.ndarray, Queries]]:
        """Splits the queries that have a known item into chunks, and yields each with its row numbers."""
        if self.reads_unseen:
            known = queries.history.where(disk.piecewise(lambda items: items != NO_ITEM, queries.history.items))
        else:
            known = self.catalogue.known_in(queries)
            queries = replace(queries, history=known)
        answerable = np.arange(len(queries)) if self.reads_live else disk.rows_where(known.lengths)
        size = max(1, CELLS_PER_CHUNK // max(width, 256))
        if queries.live and len(answerable) > size:  # queries that are close in time share most of their counts
            answerable = answerable[np.argsort(queries.live.moments[answerable])]
        for start in range(0, len(answerable), size):
            rows = answerable[start : start + size]
            chunk = queries if len(rows) == len(queries) else queries.take(rows)
            yield rows, chunk


def build(config: ModelConfig) -> Model:
    """An unfitted model. Its module is imported only now, so torch loads only for a network."""
    return class_at(type(config).model)(config)


def class_at(place: str | type) -> Any:
    """The class itself, imported if it is given as `module:Class`."""
    return pkgutil.resolve_name(place) if isinstance(place, str) else place
