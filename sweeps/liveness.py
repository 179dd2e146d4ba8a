"""Whether the worker of a running trial is still alive.

Optuna's own heartbeat needs a database, not a journal file, and notices a dead local worker only after a timeout.
"""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import psutil
from optuna.trial import FrozenTrial

SECONDS_BETWEEN_BEATS = 30
HEARTBEAT_TIMEOUT_SECONDS = 600


def record_owner(trial: optuna.Trial) -> None:
    """Records that this process runs the trial, with a first heartbeat."""
    process = psutil.Process()
    trial.set_user_attr("owner", [socket.gethostname(), process.pid, process.create_time()])
    trial.set_user_attr("beat", time.time())


def is_alive(trial: FrozenTrial) -> bool:
    """A worker on this machine is looked up by its pid. One on another is dead once its heartbeat times out."""
    if "beat" not in trial.user_attrs:
        return False
    host, pid, created = trial.user_attrs["owner"]
    if host != socket.gethostname():
        return time.time() - trial.user_attrs["beat"] < HEARTBEAT_TIMEOUT_SECONDS
    try:
        process = psutil.Process(pid)
        is_same_process = abs(process.create_time() - created) < 5  # a pid can be reused
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def heartbeat(trial: optuna.Trial) -> Iterator[None]:
    """Records the time on the trial at intervals, from a background thread."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(SECONDS_BETWEEN_BEATS):
            trial.set_user_attr("beat", time.time())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
