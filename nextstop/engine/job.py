"""What all the fits of one command share."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Listener
from nextstop.parallel.launch import WorkerPool
from zoo.store import Store


@dataclass(frozen=True)
class Job:
    """One `fit` or `sweep` command. Each model that it fits, at whatever depth, is a stage with a name and a key."""

    folder: Path
    protocol: RunProtocol
    listener: Listener
    store: Store
    workers: WorkerPool = field(default_factory=WorkerPool)
    scores_every_epoch: bool = False
    """Even where the number of epochs is set, for a sweep to prune by."""
    used: dict[str, str] = field(default_factory=dict)
    """The key of every stage so far, with its name."""
    cut_short: dict[str, str] = field(default_factory=dict)
    """For each stage that the deadline cut short, the other key that it is kept under. No later job finds it there."""
    notices: list[str] = field(default_factory=list)
    """Where the fit fell short of its spec."""

    def give_notice(self, message: str) -> None:
        """Says it now, and again beside the scores and in the report."""
        self.notices.append(message)
        self.listener.say(message)

    def scratch(self, key: str) -> Path:
        """The folder of a stage's checkpoints."""
        return self.folder / "scratch" / key

    def lock(self, key: str) -> FileLock:
        """A sweep's worker that wants a stage waits for another that is fitting it."""
        return FileLock(self.scratch(key).with_suffix(".lock"))

    def discard(self, stage: str) -> None:
        """Deletes a stage's model and checkpoints. Its parts stay, for other stages to share."""
        for key in [key for key, name in self.used.items() if name == stage]:
            with self.lock(key):
                self.store.delete(key)
                shutil.rmtree(self.scratch(key), ignore_errors=True)
            del self.used[key]

    def seconds(self) -> dict[str, float]:
        """Of each stage that is a model, and of the steps that it timed itself."""
        seconds = {}
        for key, stage in self.used.items():
            if state := self.store.state_of(key):
                seconds[stage] = state.seconds
                seconds |= {f"{stage}/{step}": own for step, own in state.own_seconds.items()}
        return seconds
