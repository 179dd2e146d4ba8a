"""The KDD Cup layout: overlapping phases, each with its own queries, items and scores."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.contests.kdd.clicks import is_kdd_folder, kdd_files, read_kdd
from datamodules.contests.kdd.metric import fold_scores, official_scores
from datamodules.contests.kdd.phases import PHASE, PHASES, phase_copies, phase_counts, split_clicks
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import Layout, QueryGroups, Submission
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.options import Column, DataOptions, SplitName
from datamodules.tables.column_roles import find, flagged, listed
from datamodules.tables.values import whole_numbers
from datamodules.utils.ragged import Ragged
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import Splitter


class ClickSplitter(Splitter):
    """Holds out one click of each query user, as the organisers did."""

    several_queries_each = False

    @property
    def default(self) -> SplitName:
        return "last"

    def allows_repeats(self, name: SplitName, cut: int | None = None) -> bool:
        return False  # the contest's targets are never items that the user has clicked

    def _last_fold(self) -> Fold:
        return split_clicks(self.events)


class KddLayout(Layout):
    """The official tree of files."""

    name = "kdd"
    splitter = ClickSplitter
    metric = Metric("ndcg", 50)
    has_calendar = False
    query_fields = (PHASE,)
    submission = Submission(["user_id", *(f"item_id_{rank}" for rank in range(1, 51))], has_header=False)
    answer_columns = ("phase", "sequence_id", "item_id", "degree")
    official_scores = tuple(
        f"{board}_{name}@50_{part}"
        for board in ("kdd", "kdd_all")
        for name in ("ndcg", "hr")
        for part in ("full", "half")
    )
    leading_scores = ("kdd_ndcg@50_full", "kdd_ndcg@50_half")

    def recognises(self, request: LogRequest) -> bool:
        return request.folder is not None and is_kdd_folder(request.folder)

    def read(self, request: LogRequest) -> Log:
        assert request.folder is not None
        options = request.given_options()
        has_own_goal = options.target or options.predict not in (None, "event")
        if flagged(options) or options.session_gap or options.where or has_own_goal:
            raise UsageError(
                f"{request.folder} is in the KDD Cup layout, which takes no column flags. Drop them, or name one file."
            )
        log = read_kdd(request.folder, request.vocabulary)
        missing = [name for name in request.columns if name not in log.events.schema.columns]
        if missing:
            raise UsageError(f"The model uses {listed(missing)}, which the KDD Cup layout does not have.")
        return replace(log, options=DataOptions(predict="event", text_model=options.text_model), form="KDD Cup layout")

    def files_in(self, folder: Path) -> list[Path]:
        return kdd_files(folder)

    def for_split(self, events: Events, split: SplitName, wanted: Mapping[str, Column]) -> Events:
        """Which phases keep a click was decided after it, so only the contest's own split may know them."""
        return events.without_columns([PHASES]) if split in ("time", "folds") else events

    def query_groups(self, events: Events) -> QueryGroups:
        """A query gets only the items of its phase, and an item's degree counts its lines up to that phase."""
        if PHASES not in events.columns:
            return super().query_groups(events)
        counts = phase_counts(events, phase_copies(events))
        return QueryGroups(PHASE, counts > 0, counts.cumsum(axis=1).astype(np.float32))

    def score_fold(self, items: np.ndarray, fold: Fold) -> dict[str, float]:
        return fold_scores(items, fold)

    def answer_fields(self, table: pd.DataFrame) -> dict[str, np.ndarray]:
        phase = find(table.columns, "phase", "phaseid")
        degree = find(table.columns, "degree", "itemdegree")
        if not phase or not degree:
            return {}
        return {"phase": whole_numbers(table[phase], 0), "degree": whole_numbers(table[degree], 0)}

    def score_answers(self, items: np.ndarray, targets: Ragged, answers: pd.DataFrame) -> dict[str, float]:
        if "phase" not in answers or len(targets) < len(answers):  # the contest has one answer a query
            return {}
        return official_scores(items, targets, answers["phase"].to_numpy(), answers["degree"].to_numpy())
