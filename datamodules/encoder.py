"""Events as a network reads them: item tokens and side features, all fitted on visible events."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, Self

import numpy as np

from datamodules.errors import UsageError
from datamodules.events import Arrays, Events, Queries
from datamodules.goal import Goal
from datamodules.kinds import marks_of
from datamodules.layout import layout_of
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.recipes import recipes
from datamodules.network_inputs.step_sets import StepSets, starts_of
from datamodules.network_inputs.trip_features import TripView, inputs_of
from datamodules.network_inputs.trip_statistics import TripStatistics
from datamodules.options import TIME, USER, Column, Options
from datamodules.steps import step_starts
from datamodules.utils import disk
from datamodules.utils.arrays import offsets_of, positions_in, prefixed, section
from datamodules.utils.distinct import distinct_values
from datamodules.vocabulary import NO_ITEM

DIRECTION = "<direction>"
SEQUENCE = "<sequence>"
REGULAR = "<regular>"
OPTIONAL = {SEQUENCE: "sequence", REGULAR: USER}
"""The features that a query may lack, with the field that each is made from."""
REGULARS_TRIPS = 5
"""A user with at least so many trips is a regular, and gets an embedding."""
MAX_RARE = 9
RARE_SHARE = 0.075
LARGEST_COUNT = 400
"""Counts are clipped to this before they are embedded."""


class InputFeature(Options):
    """One side feature that a network takes beside the item."""

    name: str
    kind: Literal["categorical", "numeric", "vector", "item"]
    known: bool
    """Known before its event. Otherwise it is hidden whenever the event's item is."""
    built_in: bool = False
    size: int = 0
    """The rows of a categorical feature's table, or how many numbers the feature is."""


class Shape(Options):
    """What a network must know of its data. Tokens run: trained items, content-only items, rare, blank."""

    n_trained: int
    n_classes: int
    content_width: int
    sampled: bool
    repeats: bool
    """Whether an item of the history can come next. If not, it is left out of the softmax."""
    features: list[InputFeature]
    goal: Goal = Goal()
    types: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    """Which of type, weight and being a target the training events had."""

    @property
    def has_sets(self) -> bool:
        """Whether a slot is more than one item: a set of events, each with a kind and a weight."""
        return self.goal.has_sets or bool(self.marks)

    @property
    def rare(self) -> int:
        """The token that all rare and unknown items share."""
        return self.n_classes

    @property
    def blank(self) -> int:
        """The token of padding and of a hidden item."""
        return self.n_classes + 1


class Encoded(NamedTuple):
    """The item token of each event, and the feature values of each step."""

    tokens: np.ndarray
    features: dict[str, np.ndarray]
    sets: StepSets | None
    """None if each step is one plain event."""


class Encoder:
    """Turns events into a network's inputs, with the tokens, category tables and scales fitted on training events."""

    def __init__(self, options: InputOptions, shape: Shape, arrays: Arrays) -> None:
        self.options = options
        self.shape = shape
        self.arrays = arrays
        self.classes = arrays["classes"]
        """The item code of each token that can be recommended."""
        self._unknown_code = len(arrays["tokens"]) - 1
        self.tokens = np.insert(arrays["tokens"], self._unknown_code, shape.rare)
        """The token of each item code, followed by rare (for an unknown item) and, at index -1, blank (for no item)."""
        self.statistics = TripStatistics(section("statistics", arrays))

    @classmethod
    def fit(
        cls, events: Events, backwards: Events, options: InputOptions, repeats: bool, earlier: Self | None = None
    ) -> tuple[Self, Encoded]:
        """The encoder, and the training rows: those of `events`, then those of their reversed copies.

        It takes the features of an `earlier` one, with their tables and scales, so that its network's layers still fit.
        """
        trained = np.flatnonzero(events.counts > rare_limit(events, options))
        if not len(trained):
            raise UsageError(f"No item has more than {options.rare} events. Lower `rare`.")
        content_only = np.flatnonzero(events.described & (events.counts == 0))
        classes = np.concatenate([trained, content_only]).astype(np.int32)
        tokens = _token_table(classes, events.n_items)

        features = list(earlier.shape.features if earlier else _features_of(events, options, len(backwards) > 0))
        statistics = TripStatistics.of(TripView(events, options), [f.name for f in features if f.built_in])
        arrays = {"classes": classes, "tokens": tokens, **prefixed("statistics", statistics.arrays)}
        raw = _raw_training_values(features, events, backwards, options, statistics)
        for index, feature in enumerate(features):
            if earlier:
                table, size = earlier.arrays[f"tables.{feature.name}"], feature.size
            else:
                table, size = _table_of(feature, regulars(events) if feature.name == REGULAR else raw[feature.name])
            arrays[f"tables.{feature.name}"] = table
            features[index] = feature.model_copy(update={"size": size})
        shape = Shape(
            n_trained=len(trained),
            n_classes=len(classes),
            content_width=sum(vectors.shape[1] for vectors in events.content.values()),
            sampled=options.loss == "sampled" or (options.loss == "auto" and len(trained) > 4 * options.negatives),
            repeats=repeats,
            features=features,
            goal=events.goal,
            types=events.schema.types,
            marks=tuple(sorted(marks_of(events))),
        )
        encoder = cls(options, shape, arrays)
        items = disk.joined(part.items[piece] for part in (events, backwards) for piece in disk.pieces(len(part)))
        parts = [events, backwards]
        sets = StepSets.of(parts, starts_of(parts), shape.types) if shape.has_sets else None
        return encoder, encoder._encoded(items, raw, sets)

    def encode(self, queries: Queries) -> tuple[Encoded, np.ndarray]:
        """Each history followed by its coming event, whose item is blank; and their offsets, in steps."""
        items = queries.history.items
        history = replace(queries.history, items=np.where(items == NO_ITEM, np.int32(self._unknown_code), items))
        trips = TripView(_with_coming(replace(queries, history=history)), self.options)
        raw = {feature.name: _raw_values(feature, trips, self.statistics) for feature in self.shape.features}
        events = trips.events
        if not self.shape.has_sets:
            return self._encoded(events.items, raw, None), events.offsets
        starts = np.insert(step_starts(history), history.offsets[1:], True)
        sets = StepSets.of([events], starts, self.shape.types)
        return self._encoded(events.items, raw, sets), offsets_of(events.count_each(starts))

    @property
    def needs_every_stop(self) -> bool:
        """Whether skipping an unknown item of a history would make some feature wrong."""
        return any(feature.built_in and recipes()[feature.name].needs_every_stop for feature in self.shape.features)

    def needs(self) -> set[str]:
        """The query fields that the features are made from."""
        fields = set()
        for feature in self.shape.features:
            if feature.name == DIRECTION or feature.name in OPTIONAL:
                continue
            if feature.built_in:
                recipe = recipes()[feature.name]
                names = inputs_of(recipe, self.options)
                reads_own_event = recipe.role == "inputs" and recipe.compute is not None
            else:
                names = [feature.name]
                reads_own_event = True
            fields.update(names)
            if feature.known and reads_own_event:
                fields.update(f"coming.{name}" for name in names)
        return fields

    def _encoded(self, items: np.ndarray, raw: Arrays, sets: StepSets | None) -> Encoded:
        """A step has the mean of its events' numbers. Its categories, and all that is known before it, are its first's.

        A query's coming step is one event. A mean of positions would also tell how large the step to predict is.
        """
        features = {}
        for feature in self.shape.features:
            values = disk.piecewise(partial(self._inputs, feature), raw[feature.name])
            if sets:
                is_averaged = feature.kind in ("numeric", "vector") and not feature.known
                values = sets.means(values) if is_averaged else disk.taken(values, sets.bounds[:-1])
            features[feature.name] = values
        return Encoded(disk.taken(self.tokens, items), features, sets)

    def _inputs(self, feature: InputFeature, values: np.ndarray) -> np.ndarray:
        """A feature's raw values as tokens, rows of its table, or standardised numbers."""
        table = self.arrays[f"tables.{feature.name}"]
        if feature.kind == "item":
            return self.tokens[values]
        if feature.kind == "categorical":  # row 0 stands for a hidden or unseen value
            return (positions_in(table, values) + 1).astype(np.int32)
        mean, deviation = table
        return np.nan_to_num((values - mean) / deviation).astype(np.float32)


def rare_limit(events: Events, options: InputOptions) -> int:
    """The count up to which an item is rare.

    Unless the options give it, on trips it is the highest count up to 9 that leaves rare items a small share of events.
    """
    if options.rare is not None or not events.schema.trips:
        return options.rare or 0
    counts = events.counts
    return max(limit for limit in range(MAX_RARE + 1) if counts[counts <= limit].sum() <= RARE_SHARE * len(events))


def reverses(events: Events, options: InputOptions) -> bool:
    """Whether training also uses the sequences backwards."""
    return events.schema.trips if options.reverse is None else options.reverse


def regulars(events: Events) -> np.ndarray:
    """The users with enough trips for a vector of their own to be worth learning."""
    users, trips = np.unique(events.traits.get(USER, events.keys[:0]), return_counts=True)
    return users[trips >= REGULARS_TRIPS]


def _token_table(classes: np.ndarray, n_items: int) -> np.ndarray:
    """The token of each item code: its index in `classes`, or else rare. A last entry maps NO_ITEM to blank."""
    rare = len(classes)
    blank = rare + 1
    tokens = np.full(n_items + 1, rare, np.int32)
    tokens[classes] = np.arange(len(classes))
    tokens[NO_ITEM] = blank
    return tokens


def _features_of(events: Events, options: InputOptions, reversing: bool) -> Iterator[InputFeature]:
    """Every feature that the network gets, in its order of inputs. Their sizes are not set yet."""
    declared = {name: column for name, column in options.features.items() if column}
    if options.trip_features:
        yield from _built_in_features(events, options, declared)
    for name, column in declared.items():
        if column.kind != "time":
            yield InputFeature(name=name, kind=column.kind, known=column.known)
    if options.trip_features and "regular" not in options.without and len(regulars(events)):
        yield InputFeature(name=REGULAR, kind="categorical", known=True)
    if reversing:
        yield InputFeature(name=DIRECTION, kind="categorical", known=True)
    if options.user_embedding:
        yield InputFeature(name=SEQUENCE, kind="categorical", known=True)


def _built_in_features(events: Events, options: InputOptions, declared: dict[str, Column]) -> Iterator[InputFeature]:
    """The trip features whose columns the log has, less those that are switched off or would show a masked item."""
    known = {name: column.known for name, column in (events.schema.columns | declared).items()}
    if events.schema.clock != "date" or not layout_of(events).has_calendar:
        known.pop(TIME, None)
    if USER in events.traits:
        known[USER] = True
    embed_counts = events.schema.trips if options.embed_counts is None else options.embed_counts
    count_kind: Literal["categorical", "numeric"] = "categorical" if embed_counts else "numeric"
    for name, recipe in recipes().items():
        inputs = inputs_of(recipe, options)
        if name in options.without or name in declared or not known.keys() >= set(inputs):
            continue
        shows_earlier_item = recipe.role == "earlier items"
        if shows_earlier_item and options.objective == "masked":
            continue
        is_known = shows_earlier_item or (recipe.role == "inputs" and all(known[column] for column in inputs))
        kind = count_kind if recipe.kind == "count" else recipe.kind
        yield InputFeature(name=name, kind=kind, known=is_known, built_in=True)


def _raw_training_values(
    features: list[InputFeature], events: Events, backwards: Events, options: InputOptions, statistics: TripStatistics
) -> Arrays:
    """Each feature's `_raw_values` for the events, followed by those for their reversed copies."""
    values = {feature.name: disk.GrowingArray() for feature in features}
    for part, reverse in ((events, False), (backwards, True)):
        if not features or not len(part):
            continue
        for trips in TripView(part, options).pieces():
            for feature in features:
                values[feature.name].append(_raw_values(feature, trips, statistics, out_of_fold=True, reverse=reverse))
    return {name: array.finish() for name, array in values.items()}


def _raw_values(
    feature: InputFeature, trips: TripView, statistics: TripStatistics, out_of_fold: bool = False, reverse: bool = False
) -> np.ndarray:
    """A feature's value for each event, before categories are numbered and numbers standardised."""
    events = trips.events
    if feature.name == DIRECTION:
        return np.full(len(events), int(reverse))
    if feature.name == SEQUENCE:
        return events.keys[events.owners]
    if feature.name == REGULAR:
        return events.traits.get(USER, np.zeros_like(events.keys))[events.owners]
    if feature.built_in:
        recipe = recipes()[feature.name]
        values = recipe.compute(trips) if recipe.compute else statistics.look_up(trips, feature.name, out_of_fold)
        if recipe.kind == "count" and feature.kind == "categorical":
            return np.nan_to_num(values).clip(-LARGEST_COUNT, LARGEST_COUNT).astype(np.int64)
    else:
        values = events.columns[feature.name]
    if feature.kind == "numeric":
        return (np.sign(values) * np.log1p(np.abs(values))).astype(np.float32)[:, None]
    return values


def _table_of(feature: InputFeature, values: np.ndarray) -> tuple[np.ndarray, int]:
    """A categorical feature's values, or the means and deviations of numbers; and the feature's size."""
    if feature.kind == "item":
        return np.zeros(0), 0
    if feature.kind == "categorical":
        distinct = distinct_values(values)
        return distinct, len(distinct) + 1
    mean = _mean_of_present(values, lambda present: present)
    deviation = np.sqrt(_mean_of_present(values, lambda present: (present - mean) ** 2))
    deviation = np.where(deviation > 1e-6, deviation, 1)
    return np.stack([mean, deviation]).astype(np.float32), values.shape[1]


def _mean_of_present(values: np.ndarray, measure: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """For each column, the mean of `measure` over its finite values, or 0 if it has none."""
    totals = np.zeros(values.shape[1])
    counts = np.zeros(values.shape[1])
    for piece in disk.pieces(len(values)):
        is_present = np.isfinite(values[piece])
        totals += np.where(is_present, measure(values[piece]), 0).sum(axis=0, dtype=float)
        counts += is_present.sum(axis=0)
    return totals / counts.clip(min=1)


def _with_coming(queries: Queries) -> Events:
    """The histories, each with its coming event appended as a row without an item."""
    history = queries.history
    ends = history.offsets[1:]

    def extended(name: str, values: np.ndarray) -> np.ndarray:
        # What is not known of the coming event is hidden later, so any filler does.
        return np.insert(values, ends, queries.coming.get(name, values[history.last_rows]), axis=0)

    return replace(
        history,
        items=np.insert(history.items, ends, NO_ITEM),
        times=extended(TIME, history.times),
        offsets=history.offsets + np.arange(len(history.offsets)),
        columns={name: extended(name, values) for name, values in history.columns.items()},
    )
