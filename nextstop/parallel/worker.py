"""One process of one DDP fit: `python -m nextstop.parallel.worker FOLDER`, with its rank in the environment."""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from datamodules.errors import UsageError
from datamodules.events import Events
from datamodules.utils.arrays import map_arrays
from datamodules.validation.folds import HeldOut
from nextstop.engine.context import FitContext, Start
from nextstop.engine.job import Job
from nextstop.parallel.children import become_child
from nextstop.parallel.launch import FitTask, ProcessRank, WorkerPool
from nextstop.parallel.memory import is_out_of_memory
from zoo.devices import using_accelerator
from zoo.store import Store


class Relay:
    """The `Listener` of a worker: it sends JSON lines to the command. Only the first worker sends its progress.

    It takes over standard output, and what others print there goes to standard error.
    """

    def __init__(self, is_first: bool) -> None:
        self.is_first = is_first
        self.pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(self, *message: object) -> None:
        if self.is_first:
            self._write(*message)

    def send_error(self, name: str, error: Exception) -> None:
        """Makes the command raise an exception of the named class. Any worker may."""
        self._write("raise", name, str(error))

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        self.send("report", stage, step, values)

    def progress(self, stage: str, done: int, total: int) -> None:
        self.send("progress", stage, done, total)

    def say(self, message: str) -> None:
        self.send("say", message)

    def _write(self, *message: object) -> None:
        print(json.dumps(message), file=self.pipe, flush=True)


def fit(scratch: Path, process_rank: ProcessRank, relay: Relay) -> None:
    """Fits the task in `scratch`. The first worker stores the model."""
    task = FitTask.load(scratch)
    job = Job(task.folder, task.protocol, relay, Store(task.folder / "stages"), WorkerPool(rank=process_rank))
    path = scratch / "validation.safetensors"
    validation = HeldOut.load(path) if path.exists() else None
    context = FitContext(job, task.seed, task.budget, task.stage, task.key, validation=validation, refit=task.refit)
    if task.earlier:
        is_new = map_arrays(scratch / "update.safetensors")["is_new"]
        with using_accelerator("cpu"):  # else every worker would load it to the first GPU
            context = replace(context, start=Start(job.store.load(task.earlier), is_new))
    model = context.fit_here(task.config, Events.load(scratch / "events.safetensors"))
    if process_rank.rank == 0:
        job.store.save(model)


def main() -> None:
    become_child()
    process_rank = ProcessRank.from_variables()
    relay = Relay(is_first=process_rank.rank == 0)
    try:
        fit(Path(sys.argv[1]), process_rank, relay)
    except Exception as error:
        if is_out_of_memory(error):
            relay.send_error("MemoryError", error)
        elif isinstance(error, UsageError):
            relay.send_error(type(error).__name__, error)
        elif isinstance(error, OSError):
            relay.send_error("OSError", error)
        else:
            raise
        os._exit(1)
    os._exit(0)  # tearing a process group down can hang, and nothing is left to flush


if __name__ == "__main__":
    main()
