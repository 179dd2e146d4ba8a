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
    """Whether networks are validated even if their epochs are fixed, so that a sweep can prune them."""
    used: dict[str, str] = field(default_factory=dict)
    """The key of every stage so far, with its name."""
    cut_short: dict[str, str] = field(default_factory=dict)
    """Maps the key of a stage that the deadline cut short to the key it is stored under, which no later job reuses."""
    passing: set[str] = field(default_factory=set)
    """The keys of stages that serve only until the command has finished."""
    notices: list[str] = field(default_factory=list)
    """Messages on where the fit fell short of its spec."""

    @property
    def worth_keeping(self) -> set[str]:
        """The keys of the stages that a later command should find."""
        return self.used.keys() - self.passing - set(self.cut_short.values())

    def give_notice(self, message: str) -> None:
        """Shows the message now, and keeps it for the leaderboard and the report."""
        self.notices.append(message)
        self.listener.say(message)

    def tell_if_cut_short(self) -> None:
        if self.cut_short:
            self.give_notice("The time limit cut the training short.")

    def scratch(self, key: str) -> Path:
        """The folder of a stage's checkpoints."""
        return self.folder / "scratch" / key

    def lock(self, key: str) -> FileLock:
        """The lock of a stage, which keeps two workers of a sweep from fitting it at once."""
        return FileLock(self.scratch(key).with_suffix(".lock"))

    def discard(self, stage: str) -> None:
        """Deletes a stage's model and checkpoints. Its parts stay, for other stages to share."""
        keys = [key for key, name in self.used.items() if name == stage]
        for key in keys:
            with self.lock(key):
                self.store.delete(key)
                shutil.rmtree(self.scratch(key), ignore_errors=True)
            del self.used[key]

    def seconds(self) -> dict[str, float]:
        """The duration of each stage that is a model, and of the steps that it timed itself."""
        seconds = {}
        for key, stage in self.used.items():
            state = self.store.state_of(key)
            if state:
                seconds[stage] = state.seconds
                seconds |= {f"{stage}/{step}": own for step, own in state.own_seconds.items()}
        return seconds
