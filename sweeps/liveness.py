"""Whether the worker of a running trial still lives. Optuna's own heartbeat does not work on a journal file."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import psutil
from optuna.trial import FrozenTrial

SECONDS_BETWEEN_BEATS, SECONDS_OF_SILENCE = 30, 600


def sign(trial: optuna.Trial) -> None:
    """Marks the trial as this process's."""
    process = psutil.Process()
    trial.set_user_attr("owner", [socket.gethostname(), process.pid, process.create_time()])
    trial.set_user_attr("beat", time.time())


def is_alive(trial: FrozenTrial) -> bool:
    """A worker on this machine is looked up. One on another counts as dead after a long silence."""
    if "beat" not in trial.user_attrs:
        return False
    host, pid, created = trial.user_attrs["owner"]
    if host != socket.gethostname():
        return time.time() - trial.user_attrs["beat"] < SECONDS_OF_SILENCE
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - created) < 5 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def beating(trial: optuna.Trial) -> Iterator[None]:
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
