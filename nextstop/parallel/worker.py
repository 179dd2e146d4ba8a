"""One process of one DDP fit: `python -m nextstop.parallel.worker FOLDER`, with its rank in the environment."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from datamodules.errors import UsageError
from datamodules.events import Events, HeldOut
from nextstop.engine.context import FitContext
from nextstop.engine.job import Job
from nextstop.parallel.launch import FitTask, ProcessRank, WorkerPool, become_child
from nextstop.parallel.memory import is_out_of_memory
from zoo.store import Store


class Relay:
    """Sends the first worker's progress to the command, over what was standard output."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self.pipe = os.fdopen(os.dup(sys.stdout.fileno()), "w")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def send(self, *message: object) -> None:
        if self.speaks or message[0] == "raise":
            print(json.dumps(message), file=self.pipe, flush=True)

    def report(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        self.send("report", stage, step, values)

    def progress(self, stage: str, done: int, total: int) -> None:
        self.send("progress", stage, done, total)

    def say(self, message: str) -> None:
        self.send("say", message)


def fit(scratch: Path, place: ProcessRank, relay: Relay) -> None:
    task = FitTask.found_in(scratch)
    job = Job(task.folder, task.protocol, relay, Store(task.folder / "stages"), WorkerPool(rank=place))
    path = scratch / "validation.safetensors"
    validation = HeldOut.load(path) if path.exists() else None
    context = FitContext(job, task.seed, task.budget, task.stage, task.key, validation=validation, refit=task.refit)
    model = context.fit_here(task.config, Events.load(scratch / "events.safetensors"))
    if place.rank == 0:
        job.store.save(model)


def main() -> None:
    become_child()
    place = ProcessRank.from_variables()
    relay = Relay(speaks=place.rank == 0)
    try:
        fit(Path(sys.argv[1]), place, relay)
    except Exception as error:
        if is_out_of_memory(error):
            relay.send("raise", "MemoryError", str(error))
        elif isinstance(error, UsageError | OSError):
            relay.send("raise", type(error).__name__ if isinstance(error, UsageError) else "OSError", str(error))
        else:
            raise
        os._exit(1)
    os._exit(0)  # tearing a process group down can hang, and nothing is left to flush


if __name__ == "__main__":
    main()
