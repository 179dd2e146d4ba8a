"""When a ranker falls back on its best source. Boosters that learn from few or noisy queries can do worse than it.

`Ranker._fit` asks `can_learn` before it trains boosters, and `after_validation` afterwards. Without any validation
query, as in a refit, there is no second question and the boosters stay.
"""

from typing import NamedTuple

from datamodules.validation.metrics import Metric
from ranking.boosters.screening import varies
from ranking.boosters.training_rows import TrainingRows
from ranking.ranker.config import Adjustment, RankerConfig
from ranking.ranker.state import Comparison

MIN_QUERIES = 10


class Fallback(NamedTuple):
    """The source that answers in the ranker's place, and what the user is told."""

    source: str
    message: str


def can_learn(rows: TrainingRows) -> bool:
    """Whether boosters may be trained on these rows: they need ten queries, and a feature that varies."""
    return rows.starts.sum() >= MIN_QUERIES and any(map(varies, rows.columns.values()))


def without_boosters(source_scores: dict[str, float]) -> Fallback:
    """The best source, whatever the spec says."""
    return _on_best(source_scores, "has too little to learn from")


def after_validation(config: RankerConfig, comparison: Comparison, metric: Metric) -> Fallback | None:
    """The best source, if it ties with the boosters or beats them on the validation queries.

    The spec must say `fallback: true`. An adjustment turns the rule off: it asks for something other than accuracy,
    which a source alone cannot give.
    """
    best_score = max(comparison.sources.values())
    if not config.fallback or config.adjustment != Adjustment() or comparison.ranker > best_score:
        return None
    figures = f"{metric} {comparison.ranker:.4f} against {best_score:.4f}"
    return _on_best(comparison.sources, f"does not beat its best source on validation ({figures})")


def _on_best(source_scores: dict[str, float], reason: str) -> Fallback:
    source = max(source_scores, key=source_scores.__getitem__)
    return Fallback(source, f"The ranker {reason}, so the source {source!r} answers in its place.")
