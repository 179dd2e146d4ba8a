"""Weights & Biases: one run for each fit of a job, in one group. Its failures never stop a training."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.terminal import say


def check_login(mode: str | None) -> None:
    """Fails at once where W&B would prompt for ever, or fail after the data was read."""
    if mode:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read once, at W&B's first use
        os.environ.setdefault("WANDB_SILENT", "true")
    if mode == "online":
        import wandb

        if not wandb.login(prompt=False, verify=False):
            raise UsageError("--wandb online needs a login. Run `wandb login`, set WANDB_API_KEY, or use offline.")


class Tracker:
    def __init__(self, mode: str, group: str, folder: Path) -> None:
        project = os.environ.get("WANDB_PROJECT", "nextstop")
        self.place: dict[str, Any] = {"mode": mode, "project": project, "group": group, "dir": folder}
        self.runs: list[Any] = []
        self.working = True

    def start(self, name: str, config: Mapping[str, Any]) -> None:
        """Opens the run that gets all curves from now on."""
        if not self.working:
            return
        with self._guarded():
            import wandb

            options = {"reinit": "create_new", "settings": wandb.Settings(console="off"), **self.place}
            self.runs.append(wandb.init(name=name, config=dict(config), **options))

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """Each stage has its own x-axis: W&B drops values whose global step is lower than an earlier one."""
        if not self.working:
            return
        if stage.startswith(("fold-", "trial-")):  # these have runs of their own, whose curves should share charts
            stage = stage.partition("/")[2] or "fit"
        with self._guarded():
            for name in values:
                self.runs[-1].define_metric(f"{stage}/{name}", step_metric=f"{stage}/step")
            self.runs[-1].log({f"{stage}/{name}": value for name, value in {**values, "step": step}.items()})

    def summarise(self, values: Mapping[str, Any], every_run: bool = False) -> None:
        if not self.working:
            return
        with self._guarded():
            for run in self.runs if every_run else self.runs[-1:]:
                run.summary.update(dict(values))

    def finish(self, failed: bool = False) -> None:
        while self.runs:
            with self._guarded():
                self.runs.pop().finish(exit_code=int(failed))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.working:
                say(f"W&B failed, and the fit goes on without it: {error}")
            self.working = False


@contextmanager
def tracking(
    mode: str | None, group: str, folder: Path, orderly: tuple[type[Exception], ...] = ()
) -> Iterator[Tracker | None]:
    """An exception marks the runs as failed, unless it is an `orderly` way to end."""
    tracker, failed = Tracker(mode, group, folder) if mode else None, True
    try:
        yield tracker
        failed = False
    except orderly:
        failed = False
        raise
    finally:
        if tracker:
            tracker.finish(failed)
