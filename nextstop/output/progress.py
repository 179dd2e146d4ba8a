"""Where a fit's progress goes: the terminal, a CSV file and, if asked, W&B. A stage is named like `fold-1/mlp`."""

import csv
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from datamodules.tables.formulas import escaped_cell
from datamodules.utils.terminal import printable, say
from nextstop.output.wandb_runs import Tracker

SECONDS_BETWEEN_LINES = 2.0


class Listener(Protocol):
    """Receives the progress of a job's stages."""

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """Takes one point of a stage's curves, such as an epoch's loss."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """Takes how many of a stage's steps are done."""

    def say(self, message: str) -> None:
        """Takes a message for the user."""


class Monitor:
    """The `Listener` that keeps the logs. It draws a bar on a terminal, and prints a line now and then elsewhere."""

    def __init__(self, logs: Path, tracker: Tracker | None = None, quiet: bool = False) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = logs
        self.tracker = tracker
        self.quiet = quiet
        console = Console(stderr=True)
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[latest]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self.draws = console.is_terminal and not quiet
        self._bar: TaskID | None = None
        self._bar_stage = ""
        self._last_line = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Removes the bar when the block ends."""
        try:
            yield
        finally:
            if self._bar is not None:
                self.display.stop()

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        self._append_to_curves(stage, step, values)
        if self.tracker:
            self.tracker.log(stage, step, values)
        latest = f"{step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items())
        if self.draws:
            self.display.update(self._bar_of(stage), latest=printable(latest))
        elif not self.quiet and time.time() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.time()
            say(f"  {stage} {latest}")

    def progress(self, stage: str, done: int, total: int) -> None:
        if self.draws:
            self.display.update(self._bar_of(stage), completed=done, total=total)

    def say(self, message: str) -> None:
        with (self.logs / "messages.txt").open("a", encoding="utf-8") as file:
            print(printable(message), file=file)
        if not self.quiet:
            say(message)

    def _append_to_curves(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        with (self.logs / "curves.csv").open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if file.tell() == 0:
                writer.writerow(["stage", "step", "name", "value"])
            for name, value in values.items():
                writer.writerow([escaped_cell(stage), step, escaped_cell(name), value])

    def _bar_of(self, stage: str) -> TaskID:
        """The stage's bar, which replaces that of the stage before."""
        if self._bar is not None:
            if self._bar_stage == stage:
                return self._bar
            self.display.remove_task(self._bar)
        self.display.start()
        self._bar = self.display.add_task(printable(stage), total=None, latest="")
        self._bar_stage = stage
        return self._bar
