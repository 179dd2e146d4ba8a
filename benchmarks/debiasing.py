"""What each stage and feature group adds to a run of debias_contest or debias_ranker on the KDD Cup clicks.

    python benchmarks/debiasing.py RUN KDD_FOLDER

The sources and the training rows come from the run. To save time, the boosters learn from two samples only.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamodules.contests.kdd.clicks import read_kdd
from datamodules.contests.kdd.metric import FINAL_PHASES, fold_scores
from datamodules.contests.kdd.phases import PHASE, split_clicks
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric, ranks_of
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Monitor
from nextstop.specs import load_spec
from ranking.boosters.ensemble import BoosterEnsemble
from ranking.boosters.screening import screen
from ranking.ranker.config import Adjustment, RankerConfig
from ranking.ranker.rare_boost import Rarity
from ranking.ranker.training import fit_inner_stage
from zoo.store import Store

GROUPS = {
    "phase counts": ("phase_",),
    "all counts": ("popularity.", "phase_", "taste."),
    "time": ("timing.", "recent_popularity.", "later_popularity."),
    "co-occurrence": ("co_occurrence.",),
    "second order": ("second_order.",),
    "walk embeddings": ("node2vec", "deepwalk"),
    "SASRec": ("sasrec",),
    "later clicks": (".later_",),
}
"""A column belongs to a group if its name holds one of these."""
ADJUSTMENTS = {"no adjustment": Adjustment(), "popularity factor": Adjustment(floor=0.61)} | {
    f"factor and boost {boost}": Adjustment(floor=0.61, rare_boost=boost) for boost in (2, 3, 5)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    fold = split_clicks(read_kdd(arguments.folder).events)
    final = np.flatnonzero(np.isin(fold.held_out.queries.coming[PHASE], FINAL_PHASES))
    with tempfile.TemporaryDirectory() as scratch:
        protocol, folder = RunProtocol(split="last", metric=Metric("ndcg", 50), repeats=False, seed=0), Path(scratch)
        job = Job(folder, protocol, Monitor(folder, quiet=True), Store(folder / "stages", arguments.run / "stages"))
        ablate(arguments.run, replace(fold, held_out=fold.held_out.take(final)), job)


def ablate(run: Path, fold: Fold, job: Job) -> None:
    config, context = load_spec(run / "config.yaml").config, FitContext.of(job)
    if not isinstance(config, RankerConfig):
        raise SystemExit(f"{run} is not a run of debias_contest or debias_ranker.")
    inner = fit_inner_stage(config, fold.visible, context)
    rows = inner.sample_rows(context).joined()
    pipeline = inner.refit(fold.visible, "final", context)
    light = config.model_copy(update={"sampling": config.sampling.model_copy(update={"samples": 2})})
    queries = fold.held_out.queries
    catalogue = pipeline.catalogue

    def show(name: str, items: np.ndarray) -> None:
        scores, recall = fold_scores(items, fold), np.isfinite(ranks_of(items, fold.held_out.targets).values).mean()
        full, half = scores["kdd_ndcg@50_full"], scores["kdd_ndcg@50_half"]
        print(f"{name:44}full {full:.4f}  half {half:.4f}  recall@{items.shape[1]} {recall:.4f}", flush=True)

    def rank(name: str, columns: list[str], adjustments: dict[str, Adjustment]) -> None:
        ensemble = BoosterEnsemble.train(light, columns, rows, context, context.budget)
        items, scores = pipeline.rank(queries, ensemble)
        for label, adjustment in adjustments.items():
            factors = Rarity.of(pipeline, queries, items, inner.medians).factors(adjustment)
            show(f"{name} {label}", catalogue.best(queries.history, items, scores * factors, 50).items)

    lists = {name: pipeline.sources[name].top_k(queries, 1000).items for name in ("item_cf", "node2vec", "deepwalk")}
    show("Item CF", lists["item_cf"])
    show("union of Item CF, node2vec, DeepWalk", pipeline.retrieval.unite(queries, lists, catalogue))
    show("their product", pipeline.sources["retriever"].top_k(queries, 1000).items)
    show("the ranker's candidates", pipeline.retrieval.unite(queries, pipeline.retrieval.propose(queries), catalogue))
    columns, own = screen(rows, config.screen)[0], {"": config.adjustment}
    rank("ranker,", columns, ADJUSTMENTS)
    for group, marks in GROUPS.items():
        if len(kept := [column for column in columns if not any(mark in column for mark in marks)]) < len(columns):
            rank(f"without {group}", kept, own)


if __name__ == "__main__":
    main()
