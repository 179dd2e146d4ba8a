"""Several devices: each network's fit runs in fresh worker processes, and the command itself stays outside DDP."""

import builtins
import json
import os
import socket
import subprocess
import threading
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.errors import Diverged, OutOfTime, UsageError
from datamodules.events import Events
from datamodules.utils.arrays import save_arrays
from datamodules.utils.threads import thread_count
from datamodules.validation.folds import HeldOut
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Listener
from nextstop.parallel.children import ChildTask, child_process
from zoo.budget import Budget
from zoo.config import Part
from zoo.devices import chosen_device, describe, gpu_count

WORKER_ERRORS = {error.__name__: error for error in (UsageError, Diverged, OutOfTime)}
"""The toolkit's exceptions that a worker can send back by name. Any other name is that of a built-in exception."""


class FitTask(ChildTask):
    """One network's fit, as a DDP worker gets it. The fields are those of its `FitContext` and `Job`."""

    config: Part
    protocol: RunProtocol
    folder: Path
    scratch: Path
    stage: str
    key: str
    seed: int
    budget: Budget
    refit: bool
    earlier: str | None
    """The key of the model to update."""


class ProcessRank(NamedTuple):
    """A process's index among those of one fit, and their number: overall, and on its own machine."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    def variables(self) -> dict[str, str]:
        """The environment variables that torchrun would set for this process."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "GROUP_RANK": str(self.rank // self.local_size),
        }

    @classmethod
    def from_variables(cls) -> "ProcessRank":
        return cls(
            rank=int(os.environ["RANK"]),
            size=int(os.environ["WORLD_SIZE"]),
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        )


class WorkerPool:
    """The workers that this process starts. `rank` is set inside a worker, which starts none."""

    def __init__(self, devices: int | None = None, rank: ProcessRank | None = None) -> None:
        self.devices = devices
        self.rank = rank

    @cached_property
    def size(self) -> int:
        """How many processes train a network: `devices`, or else one for each GPU."""
        gpus = gpu_count()
        if self.devices and self.devices > gpus > 0:
            raise UsageError(f"--devices {self.devices} asks for more GPUs than the {gpus} that are visible.")
        return self.devices or max(gpus, 1)

    def description(self) -> str:
        """Such as `NVIDIA H200, bf16, 4 under DDP`."""
        return describe(chosen_device()) + (f", {self.size} under DDP" if self.size > 1 else "")

    def run(
        self, task: FitTask, events: Events, validation: HeldOut | None, is_new: np.ndarray | None, listener: Listener
    ) -> None:
        """Fits the task's network in worker processes, and returns once the first has stored the model."""
        task.scratch.mkdir(parents=True, exist_ok=True)
        events.save(task.scratch / "events.safetensors")
        (task.scratch / "validation.safetensors").unlink(missing_ok=True)
        if validation is not None:
            validation.save(task.scratch / "validation.safetensors")
        if is_new is not None:
            save_arrays({"is_new": is_new}, task.scratch / "update.safetensors")
        task.save(task.scratch)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with ExitStack() as stack:
            workers = [stack.enter_context(worker) for worker in self.local_workers(task.scratch, port)]
            supervise(workers, listener)

    def local_workers(self, scratch: Path, port: int) -> list[AbstractContextManager[subprocess.Popen]]:
        """The workers that this process runs. Each starts when its context is entered."""
        ranks = [ProcessRank(index, self.size, index, self.size) for index in range(self.size)]
        return [worker_process(scratch, rank, "127.0.0.1", port) for rank in ranks]


def worker_process(scratch: Path, rank: ProcessRank, host: str, port: int) -> AbstractContextManager[subprocess.Popen]:
    """One DDP worker for the task in `scratch`. It meets the others at `host:port`."""
    threads = max(1, thread_count() // rank.local_size)
    variables = rank.variables() | {"MASTER_ADDR": host, "MASTER_PORT": str(port), "OMP_NUM_THREADS": str(threads)}
    return child_process("nextstop.parallel.worker", scratch, variables, stdout=subprocess.PIPE)


def supervise(workers: list[subprocess.Popen], listener: Listener | None) -> None:
    """Passes the first worker's messages on. When one worker fails the others are ended, as they would wait for it."""

    def end_all_if_fails(process: subprocess.Popen) -> None:
        if process.wait():
            for other in workers:
                other.kill()

    for process in workers:
        threading.Thread(target=end_all_if_fails, args=[process], daemon=True).start()
    for process in workers:
        for line in process.stdout or []:
            _handle_message(line, listener)
    statuses = [process.wait() for process in workers]
    if any(statuses):
        raise ChildProcessError(f"A training process failed; the exit statuses were {statuses}.")


def _handle_message(line: str, listener: Listener | None) -> None:
    """Acts on a line from a worker's `Relay`: calls the listener's method, or raises the worker's error."""
    method, *arguments = json.loads(line)
    if method == "raise":
        name, message = arguments
        error_type = WORKER_ERRORS.get(name) or getattr(builtins, name)
        raise error_type(message)
    getattr(listener, method)(*arguments)
