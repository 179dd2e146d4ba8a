"""What the benchmarks share: peers in environments of their own, and whole processes timed."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("NEXTSTOP_PEERS", ROOT / ".peers"))
NEXTSTOP = [sys.executable, str(ROOT / "cli.py")]
# A child's peak memory is never reported below its parent's, so a small process stands between.
LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
print(time.perf_counter() - started, usage.ru_maxrss / 2**20, file=open(sys.argv[1], "w"), flush=True)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    seconds: float
    peak_gb: float
    output: str = ""

    @property
    def duration(self) -> str:
        return f"{self.seconds * 1e3:.3g} ms" if self.seconds < 0.1 else f"{self.seconds:.3g} s"

    def __str__(self) -> str:
        return f"{self.duration}, {self.peak_gb:.2f} GB"


def peer_python(name: str, *installs: Sequence[str]) -> Path:
    """The interpreter of a peer's environment, made on first use with one `pip install` for each of `installs`."""
    folder = PEERS / name
    python, ready = folder / "bin" / "python", folder / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for packages in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python


def timed(command: Sequence[object], environment: Mapping[str, str] = {}, status: int = 0) -> Timing:
    """Runs a command to its end. Its standard error is shown only if it ends with another `status`."""
    words = list(map(str, command))
    with tempfile.NamedTemporaryFile("r") as figures:
        launch = [sys.executable, "-S", "-c", LAUNCHER, figures.name, *words]
        done = subprocess.run(launch, capture_output=True, text=True, env={**os.environ, **environment})
        if done.returncode != status:
            raise SystemExit(f"{done.stderr}Failed: {' '.join(words)}")
        seconds, peak_gb = map(float, figures.read().split())
        return Timing(seconds, peak_gb, done.stdout)


def in_turn(*commands: Sequence[object]) -> Timing:
    timings = [timed(command) for command in commands]
    return Timing(sum(timing.seconds for timing in timings), max(timing.peak_gb for timing in timings))


def without_last_items(lines: Path, folder: Path) -> Path:
    """A copy of a line-per-sequence file that lacks each line's last item, so that `fit` cannot see a target."""
    path = folder / f"{lines.stem}-training.txt"
    path.write_text("".join(" ".join(line.split()[:-1]) + "\n" for line in lines.read_text().splitlines()))
    return path
