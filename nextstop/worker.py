"""One process of one DDP fit: `python -m nextstop.worker FOLDER`, with its rank in the environment."""

import json
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from datamodules.errors import UsageError
from datamodules.events import Events, HeldOut
from nextstop.context import FitContext, Job, Rules
from nextstop.machine import is_out_of_memory
from nextstop.plugins import load_plugins
from nextstop.processes import Place, Team, Work, become_child
from nextstop.specs import register_kinds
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


def fit(scratch: Path, place: Place, relay: Relay) -> None:
    text = (scratch / "work.json").read_text()
    load_plugins(json.loads(text)["plugins"])
    register_kinds()
    work = Work.model_validate_json(text)
    job = Job(work.folder, Rules(**work.rules), relay, Store(work.folder / "stages"), Team(place=place))
    checks = HeldOut.load(path) if (path := scratch / "checks.safetensors").exists() else None
    context = FitContext(job, work.seed, work.deadline or math.inf, work.stage, work.key, checks, refit=work.refit)
    model = context.fit_here(work.config, Events.load(scratch / "events.safetensors"))
    if place.rank == 0:
        job.store.save(model)


def main() -> None:
    become_child()
    place = Place.from_variables()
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
