"""When a ranker falls back on its best source. Boosters that learn from few or noisy queries can do worse than it."""

from typing import NamedTuple

from datamodules.validation.metrics import Metric
from ranking.ranker.config import Adjustment, RankerConfig
from ranking.ranker.state import Comparison


class Fallback(NamedTuple):
    """The source that answers in the ranker's place, and what the user is told."""

    source: str
    message: str


def without_boosters(source_scores: dict[str, float]) -> Fallback:
    """There were under ten targets among the candidates, or no feature varies. This holds whatever the spec says."""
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
