"""The official score of the KDD Cup 2020 Debiasing track."""

import numpy as np

from datamodules.contests.kdd.phases import PHASE, phase_copies, phase_counts
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric, ranks_of, rare_half

METRICS = (Metric("ndcg", 50), Metric("hr", 50))
FINAL_PHASES = (7, 8, 9)


def official_scores(items: np.ndarray, targets: Ragged, phases: np.ndarray, degrees: np.ndarray) -> dict[str, float]:
    """NDCG@50 and hit rate on every query (`full`) and on each phase's rarer targets (`half`).

    `kdd_ndcg@50_full` is the sum over phases 7 to 9, which decided the contest. `kdd_all_...` sums every phase,
    and `kdd_phase3_...` is one phase's mean. `phases` and `degrees` have one entry a query.
    """
    ranks = ranks_of(items, targets)
    by_phase: dict[int, dict[str, float]] = {}
    for phase in np.unique(phases).tolist():
        own = phases == phase
        subsets = {"full": ranks.take(own), "half": ranks.take(own).take(rare_half(degrees[own]))}
        by_phase[phase] = {
            f"{metric}_{name}": float(metric.gains(subset).mean())
            for metric in METRICS
            for name, subset in subsets.items()
        }
    boards = {"kdd": [phase for phase in by_phase if phase in FINAL_PHASES], "kdd_all": list(by_phase)}
    boards |= {f"kdd_phase{phase}": [phase] for phase in by_phase}
    scores: dict[str, float] = {}
    for board, board_phases in boards.items():
        if board_phases:
            for name in by_phase[board_phases[0]]:
                scores[f"{board}_{name}"] = sum(by_phase[phase][name] for phase in board_phases)
    return scores


def fold_scores(items: np.ndarray, fold: Fold) -> dict[str, float]:
    """The official scores of a fold's held-out clicks, or none if its queries belong to no phase."""
    targets = fold.held_out.targets
    phases = fold.held_out.queries.coming.get(PHASE)
    if phases is None:
        return {}
    # A degree counts an item's lines in the files up to the query's phase, copies included.
    degrees = phase_counts(fold.visible, phase_copies(fold.visible)).cumsum(axis=1)
    target_degrees = np.where(targets.values >= 0, degrees[targets.values, phases], 0)
    return official_scores(items, targets, phases, target_degrees)
