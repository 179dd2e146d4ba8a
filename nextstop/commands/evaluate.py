"""Scoring a file of recommendations against a file of answers."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from datamodules.errors import UsageError
from datamodules.layout import layouts
from datamodules.results.read import read_recommendations, read_truth
from datamodules.utils.ragged import Ragged
from datamodules.utils.terminal import say
from datamodules.validation.metrics import Metric, summarise
from datamodules.vocabulary import NO_ITEM, Vocabulary
from nextstop.settings import MAX_RECOMMENDATIONS


def evaluate_files(recommendations: Path, truth: Path, metric: str | None = None) -> dict[str, Any]:
    """Scores the recommendations against the answers in `truth`. An answer without recommendations is a miss."""
    given = read_recommendations(recommendations)
    answers = read_truth(truth)
    query_numbers, query_ids = answers["sequence_id"].factorize()
    answer_rows = query_ids.get_indexer(given["sequence_id"])
    given = given.assign(answer_row=answer_rows)[answer_rows >= 0]
    if not len(given):
        raise UsageError(f"No sequence id of {recommendations} stands in {truth}.")
    depth = int(given["rank"].max())
    if depth > MAX_RECOMMENDATIONS:
        raise UsageError(f"{recommendations} has ranks up to {depth:,}; the limit is {MAX_RECOMMENDATIONS:,}.")

    items, targets = _encode(given, answers, np.bincount(query_numbers), depth)
    default_metric = "ndcg@10" if depth >= 10 else f"hr@{depth}"
    chosen = Metric.parse(metric or default_metric)
    scores = summarise(items, targets, chosen)
    for layout in layouts().values():
        scores |= layout.score_answers(items, targets, answers)
    return {**scores, "model": recommendations.name, "data": truth.name, "metric": str(chosen), "queries": len(targets)}


def _encode(given: pd.DataFrame, answers: pd.DataFrame, sizes: np.ndarray, depth: int) -> tuple[np.ndarray, Ragged]:
    """Item codes: a row of `depth` recommendations for each query, and its `sizes` targets. Warns of a poor match."""
    rows = given["answer_row"].to_numpy()
    unanswered = len(sizes) - len(np.unique(rows))
    if unanswered:
        say(f"{unanswered:,} of {len(sizes):,} answers have no recommendations, and count as misses.")
    vocabulary = Vocabulary.of(answers["item_id"])
    items = np.full((len(sizes), depth), NO_ITEM, np.int32)
    items[rows, given["rank"].to_numpy() - 1] = vocabulary.encode(given["item_id"])
    if (items == NO_ITEM).all():
        examples = f"{given['item_id'].iloc[0]!r} and {answers['item_id'].iloc[0]!r}"
        say(f"No recommended item is among the answers. Do both files write ids alike? They begin with {examples}.")
    return items, Ragged.of(vocabulary.encode(answers["item_id"]), sizes)
