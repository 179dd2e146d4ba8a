"""What the benchmarks share: peers in environments of their own, and whole processes timed."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PEERS = Path(os.environ.get("NEXTSTOP_PEERS", ROOT / ".peers"))
NEXTSTOP = [sys.executable, ROOT / "cli.py"]


class Timing(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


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


def timed(command: Sequence[object], environment: Mapping[str, str] = {}) -> Timing:
    """Runs a command to its end. Its standard error passes through."""
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env={**os.environ, **environment}
    )
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    return Timing(time.perf_counter() - started, usage.ru_maxrss / 2**20, output)


def without_last_items(lines: Path, folder: Path) -> Path:
    """A copy of a line-per-sequence file that lacks each line's last item, so that `fit` cannot see a target."""
    path = folder / f"{lines.stem}-training.txt"
    path.write_text("".join(" ".join(line.split()[:-1]) + "\n" for line in lines.read_text().splitlines()))
    return path
