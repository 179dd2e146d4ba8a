"""From a request's queries to its lists of raw ids."""

from dataclasses import replace

import numpy as np

from datamodules.errors import UsageError
from datamodules.events import Events, Queries
from datamodules.logs.from_lists import queries_from_lists
from datamodules.logs.marks import LIST_MARKS
from datamodules.options import USER
from datamodules.tables.values import text_of
from datamodules.vocabulary import NO_ITEM, Vocabulary
from nextstop.runs.requests import item_mask
from nextstop.runs.run import Run
from nextstop.serving.bodies import Query, RankingOptions
from nextstop.serving.feed import Feed

MAX_ANSWERS = 1_000_000


def answer(run: Run, feed: Feed | None, queries: list[Query], options: RankingOptions) -> list[dict[str, list]]:
    """The fields of an `Answer` for each query."""
    if len(queries) * options.k > MAX_ANSWERS:
        raise UsageError(f"Queries times k may be at most {MAX_ANSWERS:,}.")
    view = feed.view if feed else None
    vocabulary = view.vocabulary if view else run.vocabulary
    allowed = item_mask(vocabulary, options.allowed, options.excluded)
    answers = {}
    for indices in _group_by_fields(queries):
        group = [queries[index] for index in indices]
        if group[0].history is not None:
            batch = _encode(run, vocabulary, group)
        elif feed and view:
            batch = Queries(feed.histories([text_of(query.sequence) for query in group], view))
        else:
            raise UsageError("history: It is needed, since this server was started without --events.")
        ranking = run.rank(view.attach(batch) if view else batch, options.k, allowed)
        for index, items, scores in zip(indices, ranking.items, ranking.scores, strict=True):
            listed = items != NO_ITEM
            answers[index] = {"items": vocabulary.ids[items[listed]].tolist(), "scores": scores[listed].tolist()}
    return [answers[index] for index in range(len(queries))]


def warm_up(run: Run, feed: Feed | None) -> None:
    """Ranks a made-up query, with a zero for each field that the run knows."""
    common = run.model.catalogue.by_popularity[:5]
    bare = Events.from_lists([common], len(run.vocabulary))
    columns = {name: np.zeros((len(common), *shape), dtype) for name, (dtype, shape) in run.record.arrays.items()}
    history = replace(bare, schema=run.record.events, columns=columns, traits={USER: np.zeros(1, np.int64)})
    for queries in [Queries(history), *([] if run.record.needs else [Queries(bare)])]:
        run.model.top_k(feed.view.attach(queries) if feed else queries, 10)


def _group_by_fields(queries: list[Query]) -> list[list[int]]:
    """The indices of the queries, in groups that carry the same fields and so can be ranked as one batch."""
    groups: dict[tuple, list[int]] = {}
    for index, query in enumerate(queries):
        missing = tuple(getattr(query, name) is None for name in ("history", "times", "user", "sequence", *LIST_MARKS))
        signature = (missing, frozenset(query.fields), frozenset(query.context))
        groups.setdefault(signature, []).append(index)
    return list(groups.values())


def _encode(run: Run, vocabulary: Vocabulary, queries: list[Query]) -> Queries:
    """One batch from queries that all carry the same fields."""
    first = queries[0]
    given_marks = [name for name in LIST_MARKS if getattr(first, name) is not None]
    return queries_from_lists(
        [query.history or [] for query in queries],
        vocabulary,
        run.record.events,
        times=None if first.times is None else [query.times or [] for query in queries],
        fields={name: [query.fields[name] for query in queries] for name in first.fields},
        coming={name: [query.context[name] for query in queries] for name in first.context},
        users=None if first.user is None else [query.user for query in queries],
        ids=None if first.sequence is None else [query.sequence for query in queries],
        options=run.record.options,
        marks={name: [getattr(query, name) for query in queries] for name in given_marks},
    )
