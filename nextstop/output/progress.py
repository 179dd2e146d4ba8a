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
    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None: ...

    def progress(self, stage: str, done: int, total: int) -> None: ...

    def say(self, message: str) -> None: ...


class Monitor:
    """Draws a bar on a terminal, and writes a line now and then anywhere else."""

    def __init__(self, logs: Path, tracker: Tracker | None = None, quiet: bool = False) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        self.logs, self.tracker, self.quiet = logs, tracker, quiet
        console = Console(stderr=True)
        texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[latest]}")]
        columns = (texts[0], BarColumn(), TimeElapsedColumn(), texts[1])
        self.bars = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self.draws = console.is_terminal and not quiet
        self._bar: tuple[str, TaskID] | None = None
        self._last_line = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._bar:
                self.bars.stop()

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        with (self.logs / "curves.csv").open("a", newline="", encoding="utf-8") as file:
            header = [] if file.tell() else [("stage", "step", "name", "value")]
            rows = [(escaped_cell(stage), step, escaped_cell(name), value) for name, value in values.items()]
            csv.writer(file).writerows([*header, *rows])
        if self.tracker:
            self.tracker.log(stage, step, values)
        latest = f"{step}: " + ", ".join(f"{name} {value:.4f}" for name, value in values.items())
        if self.draws:
            self.bars.update(self._task(stage), latest=printable(latest))
        elif not self.quiet and time.time() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.time()
            say(f"  {stage} {latest}")

    def progress(self, stage: str, done: int, total: int) -> None:
        if self.draws:
            self.bars.update(self._task(stage), completed=done, total=total)

    def say(self, message: str) -> None:
        with (self.logs / "messages.txt").open("a", encoding="utf-8") as file:
            print(printable(message), file=file)
        if not self.quiet:
            say(message)

    def _task(self, stage: str) -> TaskID:
        if self._bar is None or self._bar[0] != stage:
            if self._bar:
                self.bars.remove_task(self._bar[1])
            self.bars.start()
            self._bar = stage, self.bars.add_task(printable(stage), total=None, latest="")
        return self._bar[1]
