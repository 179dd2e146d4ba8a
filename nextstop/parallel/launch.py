"""Several devices: each network's fit runs in fresh worker processes, and the command itself stays outside DDP."""

import builtins
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import ConfigDict

from datamodules.errors import Diverged, OutOfTime, UsageError
from datamodules.events import Events, HeldOut
from datamodules.options import Options
from datamodules.utils.threads import thread_count
from nextstop.engine.protocol import RunProtocol
from nextstop.output.progress import Listener
from nextstop.parallel.memory import tune_process
from nextstop.plugins import load_plugins
from nextstop.specs import register_kinds
from zoo.budget import Budget
from zoo.config import Part

ROOT = Path(__file__).resolve().parents[2]
HANDOVER = "handover.json"
LAUNCHER_VARIABLES = ("TORCHELASTIC_", "SLURM_", "GROUP_", "ROLE_")


class Handover(Options):
    """What a child process is told, through a file in the folder that it is started with."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")  # a budget may be infinite

    plugins: list[Path]

    def leave_in(self, folder: Path) -> None:
        (folder / HANDOVER).write_text(self.model_dump_json(), "utf-8")

    @classmethod
    def found_in(cls, folder: Path) -> Self:
        """Loads the plugins first, since the configs in it may be of their kinds."""
        fields = json.loads((folder / HANDOVER).read_bytes())
        load_plugins(fields["plugins"])
        register_kinds()
        return cls(**fields)


class FitTask(Handover):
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


class ProcessRank(NamedTuple):
    """A process among those of one fit."""

    rank: int
    size: int
    local_rank: int
    local_size: int

    def variables(self) -> dict[str, str]:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        return dict(zip(names, map(str, (*self, self.rank // self.local_size)), strict=True))

    @classmethod
    def from_variables(cls) -> "ProcessRank":
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))


class WorkerPool:
    """The workers that this process starts. `rank` is set inside a worker, which starts none."""

    def __init__(self, devices: int | None = None, rank: ProcessRank | None = None) -> None:
        self.devices = devices
        self.rank = rank

    @cached_property
    def size(self) -> int:
        import torch

        gpus = torch.cuda.device_count()
        if self.devices and self.devices > gpus > 0:
            raise UsageError(f"--devices {self.devices} asks for more GPUs than the {gpus} that are visible.")
        return self.devices or max(gpus, 1)

    def run(self, task: FitTask, events: Events, validation: HeldOut | None, listener: Listener) -> None:
        """Returns once the first worker has stored the model."""
        task.scratch.mkdir(parents=True, exist_ok=True)
        events.save(task.scratch / "events.safetensors")
        (task.scratch / "validation.safetensors").unlink(missing_ok=True)
        if validation is not None:
            validation.save(task.scratch / "validation.safetensors")
        task.leave_in(task.scratch)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        with ExitStack() as stack:
            workers = [stack.enter_context(start) for start in self.starts(task.scratch, port)]
            supervise(workers, listener)

    def starts(self, scratch: Path, port: int) -> list[AbstractContextManager[subprocess.Popen]]:
        places = [ProcessRank(rank, self.size, rank, self.size) for rank in range(self.size)]
        return [worker(scratch, place, "127.0.0.1", port) for place in places]


def worker(scratch: Path, place: ProcessRank, host: str, port: int) -> AbstractContextManager[subprocess.Popen]:
    threads = str(max(1, thread_count() // place.local_size))
    meeting = {"MASTER_ADDR": host, "MASTER_PORT": str(port), "OMP_NUM_THREADS": threads}
    return child("nextstop.parallel.worker", scratch, place.variables() | meeting, subprocess.PIPE)


@contextmanager
def child(
    module: str, folder: Path, variables: dict[str, str], stdout: int | None = None
) -> Iterator[subprocess.Popen]:
    """Runs `python -m module folder`, which must call `become_child` first."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    path = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    # -P keeps the working folder, which may have a `datamodules` of its own, off the import path.
    command, environment = [sys.executable, "-P", "-m", module, str(folder)], inherited | variables | path
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=stdout, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def become_child() -> None:
    """Ends this process when its standard input closes, so that it never outlives its parent, even after a kill."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    tune_process()


def supervise(workers: list[subprocess.Popen], listener: Listener | None) -> None:
    """Passes the first worker's messages on. When one worker fails the others are ended, as they would wait for it."""

    def end_all_if_fails(process: subprocess.Popen) -> None:
        if process.wait():
            for other in workers:
                other.kill()

    for process in workers:
        threading.Thread(target=end_all_if_fails, args=[process], daemon=True).start()
    errors: dict[str, Callable[[str], Exception]] = {kind.__name__: kind for kind in (UsageError, Diverged, OutOfTime)}
    for process in workers:
        for method, *arguments in map(json.loads, process.stdout or []):
            if method == "raise":
                raise (errors.get(arguments[0]) or getattr(builtins, arguments[0]))(arguments[1])
            getattr(listener, method)(*arguments)
    if any(statuses := [process.wait() for process in workers]):
        raise ChildProcessError(f"A training process failed; the exit statuses were {statuses}.")
