"""Several machines. torchrun or srun starts the same command once for each device, on a shared file system.

The first process runs the job. The others only start a worker whenever it posts a network's fit.
"""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from nextstop.parallel.launch import ProcessRank, WorkerPool, supervise, worker

LONGEST_WAIT = timedelta(days=30)
SECONDS_TO_LEAVE = 10


def launched_rank() -> ProcessRank | None:
    """This process's place, if a launcher started several."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        place = ProcessRank.from_variables()
    elif "SLURM_STEP_NUM_TASKS" in os.environ:
        names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_NUM_NODES")
        rank, size, local_rank, nodes = (int(os.environ[name]) for name in names)
        place = ProcessRank(rank, size, local_rank, size // nodes)
    else:
        return None
    return place if place.size > 1 else None


class Cluster(WorkerPool):
    def __init__(self, own: ProcessRank) -> None:
        from pytorch_lightning.plugins.environments import SLURMEnvironment
        from torch.distributed import PrefixStore, rendezvous

        super().__init__()
        self.own, self.size, self.posts = own, own.size, itertools.count()
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            slurm = SLURMEnvironment()
            os.environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
        self.host = os.environ["MASTER_ADDR"]
        store = next(rendezvous("env://", own.rank, own.size, timeout=LONGEST_WAIT))[0]
        self.board = PrefixStore(f"nextstop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def starts(self, scratch: Path, port: int) -> list[Any]:
        self._post({"scratch": str(scratch), "port": port})
        return [worker(scratch, self.own, self.host, port)]

    @contextmanager
    def leading(self) -> Iterator[None]:
        failed = True
        try:
            yield
            failed = False
        finally:
            self._post({"failed": failed})
            patience = time.time() + SECONDS_TO_LEAVE  # under srun, the board goes down with this process
            while self.board.add("left", 0) < self.size - 1 and time.time() < patience:
                time.sleep(0.05)

    def follow(self) -> int:
        """Serves the first process until it is done. Returns the exit status."""
        while "failed" not in (post := json.loads(self.board.get(str(next(self.posts))))):
            with worker(Path(post["scratch"]), self.own, self.host, post["port"]) as process:
                supervise([process], None)
        self.board.add("left", 1)
        return int(post["failed"])

    def _post(self, message: dict[str, Any]) -> None:
        self.board.set(str(next(self.posts)), json.dumps(message))
