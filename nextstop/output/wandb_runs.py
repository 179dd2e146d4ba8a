"""Weights & Biases: one run for each fit of a job, in one group. Its failures never stop a training."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from datamodules.errors import UsageError
from datamodules.utils.terminal import say

Mode = Literal["offline", "online"]

UPLOAD_SECONDS = 60
"""How long the end of a job waits for W&B, unless WANDB_FINISH_TIMEOUT says otherwise. W&B's own wait has no end."""

_offline_groups: set[str] = set()
"""The groups that met an outage. Their later runs are offline, or each trial of a sweep would wait anew."""


def check_login(mode: str | None) -> None:
    """Fails at once where W&B would prompt for ever, or fail after the data was read."""
    if mode:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read once, at W&B's first use
        os.environ.setdefault("WANDB_SILENT", "true")
    if mode == "online" and not _has_login():
        raise UsageError("--wandb online needs a login. Run `wandb login`, set WANDB_API_KEY, or use offline.")


def _has_login() -> bool:
    """Whether W&B has a login. `wandb.login` wrongly says no if a run is open or WANDB_MODE is offline."""
    from wandb.errors import AuthenticationError
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    host = wandb_setup.singleton().settings.base_url
    try:
        return authenticate_session(host=host, source="nextstop", prompt=False) is not None
    except AuthenticationError as error:
        raise UsageError(f"--wandb online cannot use the login: {error}") from None


class Tracker:
    """The W&B runs of one group. After a failure of W&B it warns once, and records nothing more."""

    def __init__(self, mode: Mode, group: str, folder: Path) -> None:
        self.mode = mode
        self.group = group
        self.folder = folder
        self.project = os.environ.get("WANDB_PROJECT", "nextstop")
        self.runs: list[Any] = []
        self.working = True

    def start(self, name: str, config: Mapping[str, Any]) -> None:
        """Opens the run that gets all curves from now on."""
        if not self.working:
            return
        with self._guarded():
            from wandb.errors import CommError

            try:
                self._open(name, config)
            except CommError as error:  # at the latest after W&B's init_timeout
                say(f"W&B did not open the run, so it is recorded offline: {error}")
                _offline_groups.add(self.group)
                self._open(name, config)

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """Logs one point of a stage's curves.

        Each stage has its own x-axis, because W&B drops values whose global step is lower than an earlier one.
        """
        if not self.working:
            return
        if stage.startswith(("fold-", "trial-")):  # these have runs of their own, whose curves should share charts
            stage = stage.partition("/")[2] or "fit"
        with self._guarded():
            run = self.runs[-1]
            for name in values:
                run.define_metric(f"{stage}/{name}", step_metric=f"{stage}/step")
            point = {**values, "step": step}
            run.log({f"{stage}/{name}": value for name, value in point.items()})

    def summarise(self, values: Mapping[str, Any], every_run: bool = False) -> None:
        """Adds the values to the summary of the latest run, or of every run."""
        if not self.working:
            return
        with self._guarded():
            runs = self.runs if every_run else self.runs[-1:]
            for run in runs:
                run.summary.update(dict(values))

    def finish(self, failed: bool = False) -> None:
        """Ends all the runs in parallel, so that an outage costs one wait and not one for each fold."""
        runs = self.runs
        self.runs = []
        with ThreadPoolExecutor(max(1, len(runs))) as pool:
            uploads = [pool.submit(run.finish, exit_code=int(failed)) for run in runs]
        timed_out = [upload for upload in uploads if isinstance(upload.exception(), TimeoutError)]
        if timed_out:
            _offline_groups.add(self.group)
        if runs and self.group in _offline_groups:
            say("The upload to W&B did not finish. `wandb sync` can send it later, from wandb/ in the output folder.")
        for upload in uploads:
            if upload not in timed_out:
                with self._guarded():
                    upload.result()

    def _open(self, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT") or UPLOAD_SECONDS)
        settings = wandb.Settings(console="off", finish_timeout=seconds, finish_timeout_raises=True)
        mode: Mode = "offline" if self.group in _offline_groups else self.mode
        run = wandb.init(
            project=self.project,
            group=self.group,
            name=name,
            config=dict(config),
            dir=self.folder,
            mode=mode,
            reinit="create_new",
            settings=settings,
        )
        self.runs.append(run)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Turns any error into one warning, and stops the tracking."""
        try:
            yield
        except Exception as error:
            if self.working:
                say(f"W&B failed, and the fit goes on without it: {error}")
            self.working = False


@contextmanager
def tracking(
    mode: Mode | None, group: str, folder: Path, expected: tuple[type[Exception], ...] = ()
) -> Iterator[Tracker | None]:
    """A tracker for the block, or None without a `mode`. Exceptions but the `expected` mark its runs as failed."""
    tracker = Tracker(mode, group, folder) if mode else None
    failed = True
    try:
        yield tracker
        failed = False
    except expected:
        failed = False
        raise
    finally:
        if tracker:
            tracker.finish(failed)
