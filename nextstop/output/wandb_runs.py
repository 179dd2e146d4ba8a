"""Weights & Biases: one run for each fit of a job, in one group. Its failures never stop a training."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datamodules.errors import UsageError
from datamodules.utils.terminal import say

UPLOAD_SECONDS = 60
"""How long the end of a job waits for W&B, unless WANDB_FINISH_TIMEOUT says otherwise. W&B's own wait has no end."""

_cut_off: set[str] = set()
"""The groups that met an outage. Their later runs are offline, or each trial of a sweep would wait anew."""


def check_login(mode: str | None) -> None:
    """Fails at once where W&B would prompt for ever, or fail after the data was read."""
    if mode:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read once, at W&B's first use
        os.environ.setdefault("WANDB_SILENT", "true")
    if mode == "online" and not _has_login():
        raise UsageError("--wandb online needs a login. Run `wandb login`, set WANDB_API_KEY, or use offline.")


def _has_login() -> bool:
    """`wandb.login` cannot tell: it says no whenever the caller has a run open or WANDB_MODE is offline."""
    from wandb.errors import AuthenticationError
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    host = wandb_setup.singleton().settings.base_url
    try:
        return authenticate_session(host=host, source="nextstop", prompt=False) is not None
    except AuthenticationError as error:
        raise UsageError(f"--wandb online cannot use the login: {error}") from None


class Tracker:
    def __init__(self, mode: str, group: str, folder: Path) -> None:
        project = os.environ.get("WANDB_PROJECT", "nextstop")
        self.mode, self.group = mode, group
        self.place: dict[str, Any] = {"project": project, "group": group, "dir": folder}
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
                _cut_off.add(self.group)
                self._open(name, config)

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
        """Side by side, so that an outage costs one wait and not one for each fold."""
        runs, self.runs = self.runs, []
        with ThreadPoolExecutor(max(1, len(runs))) as pool:
            endings = [pool.submit(run.finish, exit_code=int(failed)) for run in runs]
        late = [ending for ending in endings if isinstance(ending.exception(), TimeoutError)]
        if late:
            _cut_off.add(self.group)
        if runs and self.group in _cut_off:
            say("The upload to W&B did not finish. `wandb sync` can send it later, from wandb/ in the output folder.")
        for ending in endings:
            if ending not in late:
                with self._guarded():
                    ending.result()

    def _open(self, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        seconds = float(os.environ.get("WANDB_FINISH_TIMEOUT") or UPLOAD_SECONDS)
        settings = wandb.Settings(console="off", finish_timeout=seconds, finish_timeout_raises=True)
        mode = "offline" if self.group in _cut_off else self.mode
        options = {"mode": mode, "reinit": "create_new", "settings": settings, **self.place}
        self.runs.append(wandb.init(name=name, config=dict(config), **options))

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
