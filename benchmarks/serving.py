"""The server's latency for one request at a time over loopback, then 32 clients at once.

python benchmarks/serving.py RUN LINES [SECONDS_OF_LOAD]
"""

import http.client
import itertools
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import psutil
from harness import NEXTSTOP

REQUESTS, CLIENTS = 1000, 32


@contextmanager
def serving(run: str | Path, *flags: str | Path) -> Iterator[tuple[int, psutil.Process]]:
    """A server's port and process, once it is ready."""
    command = [*NEXTSTOP, "serve", "--run", run, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr
        try:
            yield int(process.stderr.readline().split(b";")[0].rpartition(b":")[2]), psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(port: int, histories: Iterator[list[str]]) -> Iterator[tuple[list[str], float]]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for history in histories:
            started = time.perf_counter()
            body = json.dumps({"history": history}).encode()
            connection.request("POST", "/recommend", body, {"Content-Type": "application/json"})
            yield json.load(connection.getresponse())["items"], time.perf_counter() - started


def measure(port: int, server: psutil.Process, histories: list[list[str]], seconds: float) -> None:
    expected, times = zip(*ask(port, iter(histories)), strict=True)
    print("One at a time: median {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(times, [50, 99]) * 1e3), flush=True)
    before, end = server.memory_info().rss / 2**20, time.time() + seconds

    def client(_: int) -> list[bool]:
        answers = ask(port, itertools.takewhile(lambda _: time.time() < end, itertools.cycle(histories)))
        return [items == right for (items, _), right in zip(answers, itertools.cycle(expected))]

    with ThreadPoolExecutor(CLIENTS) as pool:
        same = [flag for flags in pool.map(client, range(CLIENTS)) for flag in flags]
    print(
        f"{CLIENTS} clients for {seconds:.0f} s: {len(same):,} answers, {same.count(False)} differ; "
        f"memory {before:.0f} to {server.memory_info().rss / 2**20:.0f} MB"
    )


if __name__ == "__main__":
    lines = Path(sys.argv[2]).read_text().splitlines()
    lines = random.Random(0).sample(lines, min(REQUESTS, len(lines)))
    load = float(sys.argv[3]) if len(sys.argv) > 3 else 60
    with serving(sys.argv[1]) as (port, server):
        measure(port, server, [line.split()[1:] for line in lines], load)
