"""How near a candidate is to the history in graphs and vector spaces."""

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.steps import step_ages
from datamodules.utils.arrays import padded
from datamodules.utils.threads import kernel
from ranking.features.archive import Archive
from ranking.features.registry import Batch, feature
from ranking.retrievers.item_cf import ItemCF
from ranking.retrievers.second_order import Links
from zoo.contract import Model
from zoo.vectors.model import dot

NEWEST = 15
DECAY = 0.7
SUMMARIES = ("last", "previous", "max", "mean", "deviation", "recent", "missing")


@feature()
def second_order(batch: Batch) -> Arrays:
    """The measures of `Links.measures`, on the graph of each source that is an Item CF."""
    columns: dict[str, np.ndarray] = {}
    for name, model in _distinct_sources(batch).items():
        if isinstance(model, ItemCF):
            links = batch.archive.derive(_links_of, model)
            for side, events in batch.sides.items():
                newest = events.newest(NEWEST)
                measures = links.measures(newest, DECAY ** step_ages(newest), batch.items)
                columns |= {f"{side}{name}_{measure}": values for measure, values in measures.items()}
    return columns


@feature()
def embeddings(batch: Batch) -> Arrays:
    """Cosines in the space of each source that has `item_vectors`."""
    models = _distinct_sources(batch)
    spaces = {
        name: batch.archive.derive(_vectors_of, model)
        for name, model in models.items()
        if model.item_vectors is not None
    }
    return _cosine_columns(batch, spaces)


@feature()
def content(batch: Batch) -> Arrays:
    """Cosines of each kind of content: text, image, attributes, vectors."""
    return _cosine_columns(batch, batch.archive.events.content)


def cosine_summaries(vectors: np.ndarray, history: Events, candidates: np.ndarray) -> dict[str, np.ndarray]:
    """The SUMMARIES of each candidate's cosines with a history's newest items. Missing vectors are left out."""
    summaries = np.full((len(SUMMARIES), *candidates.shape), np.nan, np.float32)
    _summarise(vectors, history.offsets, history.items, step_ages(history), candidates, summaries)
    return dict(zip(SUMMARIES, summaries, strict=True))


def _links_of(archive: Archive, model: ItemCF) -> Links:
    return model.links.widened(archive.events.n_items)


def _vectors_of(archive: Archive, model: Model) -> np.ndarray:
    """An item that came after the fit has zeros."""
    assert model.item_vectors is not None
    return padded(model.item_vectors, archive.events.n_items)


def _distinct_sources(batch: Batch) -> dict[str, Model]:
    """A model that serves as several sources counts once, under the last of their names."""
    names = {model.key: name for name, model in sorted(batch.sources.items())}
    return {name: batch.sources[name] for name in names.values()}


def _cosine_columns(batch: Batch, spaces: Arrays) -> Arrays:
    """The `cosine_summaries` in each space, for each side of the query."""
    columns: dict[str, np.ndarray] = {}
    for name, vectors in spaces.items():
        for side, events in batch.sides.items():
            summaries = cosine_summaries(vectors, events, batch.items)
            columns |= {f"{side}{name}_{summary}": values for summary, values in summaries.items()}
    return columns


@kernel
def _summarise(
    vectors: np.ndarray,
    offsets: np.ndarray,
    history: np.ndarray,
    all_ages: np.ndarray,
    candidates: np.ndarray,
    summaries: np.ndarray,
) -> None:
    last, previous, largest, mean, deviation, recent, missing = range(len(SUMMARIES))
    for query in range(len(candidates)):
        stop = offsets[query + 1]
        start = max(offsets[query], stop - NEWEST)
        newest = vectors[history[start:stop][::-1]]
        described = np.flatnonzero((newest != 0).sum(axis=1))
        ages = all_ages[start:stop][::-1][described]
        summaries[missing, query] = len(newest) - len(ages)
        if not len(ages):
            continue
        decays = DECAY**ages
        weights = decays / max(decays.sum(), 1e-9)
        for column in range(candidates.shape[1]):
            vector = vectors[candidates[query, column]]
            if dot(vector, vector) == 0:
                continue
            total = 0.0
            squares = 0.0
            weighted = 0.0
            best = -1.0
            for place in range(len(ages)):
                cosine = np.float64(dot(vector, newest[described[place]]))
                total += cosine
                squares += cosine * cosine
                best = max(best, cosine)
                weighted += weights[place] * cosine
                if ages[place] < 2:  # the nearest item stands for its step
                    summary = previous if ages[place] else last
                    summaries[summary, query, column] = np.fmax(summaries[summary, query, column], cosine)
            average = total / len(ages)
            summaries[largest, query, column] = best
            summaries[recent, query, column] = weighted
            summaries[mean, query, column] = average
            variance = squares / len(ages) - average**2
            summaries[deviation, query, column] = np.sqrt(max(variance, 0))
