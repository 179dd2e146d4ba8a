"""Events as a network reads them: item tokens and side features, all fitted on visible events."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np

from datamodules.errors import UsageError
from datamodules.events import Arrays, Events, Queries
from datamodules.layout import layout_of
from datamodules.network_inputs.options import InputOptions
from datamodules.network_inputs.recipes import recipes
from datamodules.network_inputs.trip_features import TripView, inputs_of
from datamodules.network_inputs.trip_statistics import TripStatistics
from datamodules.options import TIME, USER, Options
from datamodules.utils.arrays import positions_in, prefixed, section
from datamodules.vocabulary import NO_ITEM

DIRECTION, SEQUENCE, REGULAR = "<direction>", "<sequence>", "<regular>"
OPTIONAL = {SEQUENCE: "sequence", REGULAR: USER}
"""The features that a query may lack, with the field that each is made from."""
REGULARS_TRIPS = 5
MAX_RARE, RARE_SHARE = 9, 0.075
LARGEST_COUNT = 400


class InputFeature(Options):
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

    @property
    def rare(self) -> int:
        return self.n_classes

    @property
    def blank(self) -> int:
        """Padding, and a hidden item."""
        return self.n_classes + 1


class Encoded(NamedTuple):
    """A row an event."""

    tokens: np.ndarray
    features: dict[str, np.ndarray]


class Encoder:
    def __init__(self, options: InputOptions, shape: Shape, arrays: Arrays) -> None:
        self.options, self.shape, self.arrays = options, shape, arrays
        self.classes = arrays["classes"]
        """The item code of each token that can be recommended."""
        self._unknown_code = len(arrays["tokens"]) - 1
        self.tokens = np.insert(arrays["tokens"], self._unknown_code, shape.rare)
        """By item code. Two more follow: rare, for an item outside the vocabulary, and at -1 blank, for no item."""
        self.statistics = TripStatistics(section("statistics", arrays))

    @classmethod
    def fit(cls, events: Events, backwards: Events, options: InputOptions, repeats: bool) -> tuple[Self, Encoded]:
        """The encoder, and the training rows: those of `events`, then those of their reversed copies."""
        counts = events.counts
        trained = np.flatnonzero(counts > rare_limit(events, options))
        if not len(trained):
            raise UsageError(f"No item has more than {options.rare} events. Lower `rare`.")
        classes = np.concatenate([trained, np.flatnonzero(events.described & (counts == 0))]).astype(np.int32)
        tokens = np.full(events.n_items + 1, len(classes), np.int32)
        tokens[classes] = np.arange(len(classes))
        tokens[NO_ITEM] = len(classes) + 1

        features = list(_features_of(events, options, len(backwards) > 0))
        statistics = TripStatistics.of(TripView(events, options), [f.name for f in features if f.built_in])
        arrays = {"classes": classes, "tokens": tokens, **prefixed("statistics", statistics.arrays)}
        views = [TripView(part, options) for part in (events, backwards) if len(part)]
        raw = {}
        for index, feature in enumerate(features):
            parts = [_raw(feature, view, statistics, out_of_fold=True, reverse=bool(i)) for i, view in enumerate(views)]
            values = raw[feature.name] = np.concatenate(parts)
            table, size = _table_of(feature, regulars(events) if feature.name == REGULAR else values)
            arrays[f"tables.{feature.name}"] = table
            features[index] = feature.model_copy(update={"size": size})
        shape = Shape(
            n_trained=len(trained),
            n_classes=len(classes),
            content_width=sum(vectors.shape[1] for vectors in events.content.values()),
            sampled=options.loss == "sampled" or (options.loss == "auto" and len(trained) > 4 * options.negatives),
            repeats=repeats,
            features=features,
        )
        encoder = cls(options, shape, arrays)
        return encoder, encoder._encoded(np.concatenate([events.items, backwards.items]), raw)

    def encode(self, queries: Queries) -> tuple[Encoded, np.ndarray]:
        """Each history followed by its coming event, whose item is blank; and the offsets of these sequences."""
        items = queries.history.items
        history = replace(queries.history, items=np.where(items == NO_ITEM, np.int32(self._unknown_code), items))
        trips = TripView(_with_coming(replace(queries, history=history)), self.options)
        raw = {feature.name: _raw(feature, trips, self.statistics) for feature in self.shape.features}
        return self._encoded(trips.events.items, raw), trips.events.offsets

    @property
    def needs_every_stop(self) -> bool:
        """Whether skipping an unknown item of a history would make some feature wrong."""
        return any(feature.built_in and recipes()[feature.name].needs_every_stop for feature in self.shape.features)

    def needs(self) -> set[str]:
        """The query fields that the features are made from."""
        fields = set()
        for feature in (feature for feature in self.shape.features if feature.name not in (DIRECTION, *OPTIONAL)):
            recipe = recipes()[feature.name] if feature.built_in else None
            names = inputs_of(recipe, self.options) if recipe else [feature.name]
            fields.update(names)
            if feature.known and (not recipe or (recipe.role == "inputs" and recipe.compute)):
                fields.update(f"coming.{name}" for name in names)
        return fields

    def _encoded(self, items: np.ndarray, raw: Arrays) -> Encoded:
        features = {}
        for feature in self.shape.features:
            values, table = raw[feature.name], self.arrays[f"tables.{feature.name}"]
            if feature.kind == "item":
                features[feature.name] = self.tokens[values]
            elif feature.kind == "categorical":  # row 0 stands for a hidden or unseen value
                features[feature.name] = (positions_in(table, values) + 1).astype(np.int32)
            else:
                features[feature.name] = np.nan_to_num((values - table[0]) / table[1]).astype(np.float32)
        return Encoded(self.tokens[items], features)


def rare_limit(events: Events, options: InputOptions) -> int:
    """On trips, the highest count up to 9 at which rare items still hold only a small share of the events."""
    if options.rare is not None or not events.schema.trips:
        return options.rare or 0
    counts = events.counts
    return max(limit for limit in range(MAX_RARE + 1) if counts[counts <= limit].sum() <= RARE_SHARE * len(events))


def reverses(events: Events, options: InputOptions) -> bool:
    return events.schema.trips if options.reverse is None else options.reverse


def regulars(events: Events) -> np.ndarray:
    """The users with enough trips for a vector of their own to be worth learning."""
    users, trips = np.unique(events.traits.get(USER, events.keys[:0]), return_counts=True)
    return users[trips >= REGULARS_TRIPS]


def _features_of(events: Events, options: InputOptions, reversing: bool) -> Iterator[InputFeature]:
    declared = {name: column for name, column in options.features.items() if column}
    known = {name: column.known for name, column in (events.schema.columns | declared).items()}
    if events.schema.clock != "date" or not layout_of(events).has_calendar:
        known.pop(TIME, None)
    if USER in events.traits:
        known[USER] = True
    embeds = events.schema.trips if options.embed_counts is None else options.embed_counts
    for name, recipe in recipes().items():
        inputs = inputs_of(recipe, options)
        wanted = options.trip_features and name not in options.without and name not in declared
        echoes = recipe.role == "earlier items"
        if wanted and known.keys() >= set(inputs) and not (echoes and options.objective == "masked"):
            counted: Literal["categorical", "numeric"] = "categorical" if embeds else "numeric"
            is_known = echoes or (recipe.role == "inputs" and all(known[column] for column in inputs))
            kind = counted if recipe.kind == "count" else recipe.kind
            yield InputFeature(name=name, kind=kind, known=is_known, built_in=True)
    for name, column in declared.items():
        if column.kind != "time":
            yield InputFeature(name=name, kind=column.kind, known=column.known)
    if options.trip_features and "regular" not in options.without and len(regulars(events)):
        yield InputFeature(name=REGULAR, kind="categorical", known=True)
    if reversing:
        yield InputFeature(name=DIRECTION, kind="categorical", known=True)
    if options.user_embedding:
        yield InputFeature(name=SEQUENCE, kind="categorical", known=True)


def _raw(
    feature: InputFeature, trips: TripView, statistics: TripStatistics, out_of_fold: bool = False, reverse: bool = False
) -> np.ndarray:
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
        distinct = np.unique(values)
        return distinct, len(distinct) + 1
    present = np.ma.masked_invalid(values)
    mean, deviation = present.mean(axis=0, dtype=float).filled(0), present.std(axis=0, dtype=float).filled(0)
    return np.stack([mean, np.where(deviation > 1e-6, deviation, 1)]).astype(np.float32), values.shape[1]


def _with_coming(queries: Queries) -> Events:
    history, ends = queries.history, queries.history.offsets[1:]

    def extended(name: str, values: np.ndarray) -> np.ndarray:
        # What is not known of the coming event is hidden later, so any filler does.
        return np.insert(values, ends, queries.coming.get(name, values[ends - 1]), axis=0)

    return replace(
        history,
        items=np.insert(history.items, ends, NO_ITEM),
        times=extended(TIME, history.times),
        offsets=history.offsets + np.arange(len(history.offsets)),
        columns={name: extended(name, values) for name, values in history.columns.items()},
    )
