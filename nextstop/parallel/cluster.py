"""Several machines. torchrun or srun starts the same command once for each device, on a shared file system.

The first process runs the job. The others only start a worker whenever it announces a network's fit.
"""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from nextstop.parallel.launch import ProcessRank, WorkerPool, supervise, worker_process

LONGEST_WAIT = timedelta(days=30)
SECONDS_TO_LEAVE = 10


def workers_for(devices: int | None, stack: ExitStack) -> WorkerPool:
    """Under torchrun or srun, every process but the first only serves that one, and ends here."""
    process_rank = launched_rank()
    if process_rank is None:
        return WorkerPool(devices)
    cluster = Cluster(process_rank)
    if process_rank.rank > 0:
        raise SystemExit(cluster.follow())
    stack.enter_context(cluster.leading())
    return cluster


def launched_rank() -> ProcessRank | None:
    """This process's rank, if torchrun or srun started several."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        rank = ProcessRank.from_variables()
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        size = int(os.environ["SLURM_STEP_NUM_TASKS"])
        rank = ProcessRank(
            rank=int(os.environ["SLURM_PROCID"]),
            size=size,
            local_rank=int(os.environ["SLURM_LOCALID"]),
            local_size=size // int(os.environ["SLURM_STEP_NUM_NODES"]),
        )
    else:
        return None
    return rank if rank.size > 1 else None


class Cluster(WorkerPool):
    """The processes that a launcher started, each with one worker. They talk through torch's key-value store."""

    def __init__(self, own_rank: ProcessRank) -> None:
        from pytorch_lightning.plugins.environments import SLURMEnvironment
        from torch.distributed import PrefixStore, rendezvous

        super().__init__()
        self.own_rank = own_rank
        self.size = own_rank.size
        self.message_numbers = itertools.count()
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            slurm = SLURMEnvironment()
            os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
        self.host = os.environ["MASTER_ADDR"]
        store, _, _ = next(rendezvous("env://", own_rank.rank, own_rank.size, timeout=LONGEST_WAIT))
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = PrefixStore(f"nextstop/{restarts}", store)

    def local_workers(self, scratch: Path, port: int) -> list[Any]:
        """This process's one worker. The other processes are told to start theirs."""
        self._send({"scratch": str(scratch), "port": port})
        return [worker_process(scratch, self.own_rank, self.host, port)]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """The block in which the first process runs the job. At its end, the others are told to exit."""
        failed = True
        try:
            yield
            failed = False
        finally:
            self._send({"failed": failed})
            self._wait_for_followers()

    def follow(self) -> int:
        """Starts a worker for each fit of the first process, until that is done. Returns the exit status."""
        message = self._receive()
        while "failed" not in message:
            with worker_process(Path(message["scratch"]), self.own_rank, self.host, message["port"]) as process:
                supervise([process], None)
            message = self._receive()
        self.store.add("left", 1)
        return int(message["failed"])

    def _wait_for_followers(self) -> None:
        """Lets the others read the last message: under srun, the store goes down with this process."""
        deadline = time.time() + SECONDS_TO_LEAVE
        while time.time() < deadline:
            n_left = self.store.add("left", 0)  # adding 0 reads the counter
            if n_left >= self.size - 1:
                return
            time.sleep(0.05)

    def _send(self, message: dict[str, Any]) -> None:
        key = str(next(self.message_numbers))
        self.store.set(key, json.dumps(message))

    def _receive(self) -> dict[str, Any]:
        """Waits for the first process's next message."""
        key = str(next(self.message_numbers))
        return json.loads(self.store.get(key))
