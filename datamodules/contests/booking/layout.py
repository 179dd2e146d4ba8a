"""The Booking.com layout: whole trips in folds, of which the test trips lack their last stop."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from datamodules.contests.booking import files
from datamodules.contests.booking.files import DERIVED, FLAGS, TRIP_DAYS, TRIP_LENGTH
from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.layout import Layout, Submission
from datamodules.logs.build import finish
from datamodules.logs.from_table import log_from_table
from datamodules.logs.log import Log
from datamodules.logs.request import LogRequest
from datamodules.network_inputs.trip_features import Recipe, TripView
from datamodules.options import Column, SplitName
from datamodules.synthetic import demo_trips
from datamodules.tables.column_roles import find
from datamodules.tables.frames import frame_part
from datamodules.tables.table import Table, open_table
from datamodules.tables.text import about
from datamodules.validation.folds import Fold
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import Splitter, split_last


class TripSplitter(Splitter):
    """A target is a trip's last stop, so a trip gives one at most."""

    several_queries_each = False

    @property
    def default(self) -> SplitName:
        return "folds"

    @property
    def finished(self) -> np.ndarray:
        events = self.events
        if TRIP_LENGTH not in events.columns:
            return super().finished
        stated = np.append(events.columns[TRIP_LENGTH], 0)[events.first_rows]  # the last sequence may be empty
        return stated == events.lengths

    def inner_fold(self, name: SplitName) -> Fold:
        if name == "last":  # the outer split has left no trip finished
            return split_last(self.events, sample=self.sample)
        return super().inner_fold(name)

    def ranker_fold(self, name: SplitName) -> Fold:
        if self._resolved(name) == "folds":  # the networks need most trips whole, to learn how they end
            return split_last(self.events, self.finished & self._one_in(3), self.sample)
        return super().ranker_fold(name)


def _remaining_stops(trips: TripView) -> np.ndarray:
    return trips.column(TRIP_LENGTH) - 1 - trips.events.positions


class BookingLayout(Layout):
    """The contest's folder, one of its files, or the built-in synthetic trips."""

    name = "booking"
    splitter = TripSplitter
    metric = Metric("hr", 4)
    sequence_columns = DERIVED
    recipes: ClassVar[Mapping[str, Recipe]] = {
        TRIP_LENGTH: Recipe.of_column("count", TRIP_LENGTH),
        "remaining": Recipe("count", (TRIP_LENGTH,), _remaining_stops, needs_every_stop=True),
        TRIP_DAYS: Recipe.of_column("count", TRIP_DAYS),
        "device_class": Recipe.of_column("categorical", "device_class"),
        "affiliate_id": Recipe.of_column("categorical", "affiliate_id"),
        "booker_country": Recipe.of_column("categorical", "booker_country"),
    }
    submission = Submission(["utrip_id", "city_id_1", "city_id_2", "city_id_3", "city_id_4"], has_header=True)

    def recognises(self, request: LogRequest) -> bool:
        if request.source is None or self._contest_files(request):
            return True
        return all(find(request.table.columns, FLAGS[flag]) for flag in ("sequence", "item"))

    def read(self, request: LogRequest) -> Log:
        """A table with only some of the contest's columns, or other flags, is a plain one with hidden last stops."""
        table = self._table_of(request)
        with about(request.label):
            options, passed_over = request.options_for(table.columns)
            is_contest = files.is_booking(table) and files.agrees(options)
        if not is_contest:
            return finish(log_from_table(table, request, files.NO_CITY))
        own_columns = {name: column for name, column in request.columns.items() if name not in DERIVED}
        request = replace(
            request, options=options.model_copy(update=FLAGS | files.RULES), columns=own_columns | files.COLUMNS
        )
        log = log_from_table(table, request, files.NO_CITY)
        events = files.with_trip_columns(log.events)
        events = replace(events, schema=events.schema.model_copy(update={"layout": self.name}))
        form = f"Booking.com layout, {log.form}"
        return finish(replace(log, events=events, form=form, notes=[*passed_over, *log.notes]))

    def files_in(self, folder: Path) -> list[Path]:
        return files.booking_files(folder)

    def for_split(self, events: Events, split: SplitName, wanted: Mapping[str, Column]) -> Events:
        """Drops a trip's length under the time split, since a live system learns it only at the trip's end."""
        if split != "time":
            return events
        leaking = sorted(DERIVED.keys() & wanted.keys())
        if leaking:
            raise UsageError(f"{leaking[0]} tells of a trip's future, so --split time cannot use it. Take it out.")
        return events.without_columns(DERIVED)

    def _contest_files(self, request: LogRequest) -> list[Path]:
        return self.files_in(request.folder) if request.folder else []

    def _table_of(self, request: LogRequest) -> Table:
        if request.source is None:
            trips = demo_trips()
            return Table([frame_part(trips.train, "train trips"), frame_part(trips.test, "test trips")])
        paths = self._contest_files(request)
        if not paths:
            return request.table
        with about(request.label):
            table = request.resources.enter_context(open_table(paths, files.NAMES))
            files.check_files(table)
        return table
