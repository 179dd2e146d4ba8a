"""The sources' scores, and how near a candidate is to the history in graphs and vector spaces."""

import numpy as np

from datamodules.events import Arrays, Events
from datamodules.utils.threads import kernel
from ranking.features.registry import Batch, feature
from ranking.retrievers.item_cf import ItemCF
from zoo.contract import Model
from zoo.vectors.model import dot

NEWEST = 15
DECAY = 0.7
SUMMARIES = ("last", "previous", "max", "mean", "deviation", "recent", "missing")


@feature()
def sources(batch: Batch) -> Arrays:
    columns = {"place": batch.candidates.places}
    for name, source in batch.candidates.by_source.items():
        columns |= {f"{name}_{field}": values for field, values in source._asdict().items()}
    return columns


@feature()
def products(batch: Batch) -> Arrays:
    """The networks' mean log-probability: alone, against popularity, and with each other source. Trees cannot add."""
    by_source = batch.candidates.by_source
    networks = [name for name in by_source if batch.sources[name].probabilistic]
    if not networks:
        return {}
    joint = np.mean([np.log(np.nan_to_num(by_source[name].scores) + 1e-7) for name in networks], axis=0)
    counts = np.log1p(batch.counts, dtype=np.float32)
    return {"networks": joint, "lift": joint - counts, "half_lift": joint - counts / 2} | {
        f"with_{name}": joint + np.log(np.nan_to_num(source.relative) + 0.02) / 2
        for name, source in by_source.items()
        if name not in networks
    }


@feature()
def second_order(batch: Batch) -> Arrays:
    """The six measures, on the graph of each source that is an Item CF."""
    columns: dict[str, np.ndarray] = {}
    for name, model in _distinct(batch).items():
        if isinstance(model, ItemCF):
            for side, events in batch.sides.items():
                newest = events.newest(NEWEST)
                measures = model.links.measures(newest, DECAY**newest.ages, batch.items)
                columns |= {f"{side}{name}_{measure}": values for measure, values in measures.items()}
    return columns


@feature()
def embeddings(batch: Batch) -> Arrays:
    """Cosines in the space of each source that has `item_vectors`."""
    spaces = {name: model.item_vectors for name, model in _distinct(batch).items() if model.item_vectors is not None}
    return _in_spaces(batch, spaces)


@feature()
def content(batch: Batch) -> Arrays:
    """Cosines of each kind of content: text, image, attributes, vectors."""
    return _in_spaces(batch, batch.archive.events.content)


def cosine_summaries(vectors: np.ndarray, history: Events, candidates: np.ndarray) -> dict[str, np.ndarray]:
    """Each candidate's cosines with the newest items of a history, summed up. Missing vectors are left out."""
    summaries = np.full((len(SUMMARIES), *candidates.shape), np.nan, np.float32)
    _summarise(vectors, history.offsets, history.items, candidates, summaries)
    return dict(zip(SUMMARIES, summaries, strict=True))


def _distinct(batch: Batch) -> dict[str, Model]:
    """A model that serves as several sources counts once, under the last of their names."""
    names = {model.key: name for name, model in sorted(batch.sources.items())}
    return {name: batch.sources[name] for name in names.values()}


def _in_spaces(batch: Batch, spaces: Arrays) -> Arrays:
    return {
        f"{side}{name}_{summary}": values
        for name, vectors in spaces.items()
        for side, events in batch.sides.items()
        for summary, values in cosine_summaries(vectors, events, batch.items).items()
    }


@kernel
def _summarise(
    vectors: np.ndarray, offsets: np.ndarray, history: np.ndarray, candidates: np.ndarray, summaries: np.ndarray
) -> None:
    last, previous, largest, mean, deviation, recent, missing = range(len(SUMMARIES))
    for query in range(len(candidates)):
        newest = vectors[history[max(offsets[query], offsets[query + 1] - NEWEST) : offsets[query + 1]][::-1]]
        steps = np.flatnonzero((newest != 0).sum(axis=1))
        weights = DECAY**steps / max((DECAY**steps).sum(), 1e-9)
        summaries[missing, query] = len(newest) - len(steps)
        for column in range(candidates.shape[1] if len(steps) else 0):
            vector = vectors[candidates[query, column]]
            if dot(vector, vector) == 0:
                continue
            total, squares, weighted, best = 0.0, 0.0, 0.0, -1.0
            for place in range(len(steps)):
                cosine = np.float64(dot(vector, newest[steps[place]]))
                total, squares, best = total + cosine, squares + cosine * cosine, max(best, cosine)
                weighted += weights[place] * cosine
                if steps[place] < 2:
                    summaries[previous if steps[place] else last, query, column] = cosine
            average = total / len(steps)
            summaries[largest, query, column], summaries[recent, query, column] = best, weighted
            summaries[mean, query, column] = average
            summaries[deviation, query, column] = np.sqrt(max(squares / len(steps) - average**2, 0))
