"""Time, memory and run size on a Parquet log of session_id, item_id and timestamp, tiled to any length. Linux only.

Each copy of the log follows the last in time, and has sessions and users of its own. Memory is the peak of `RssAnon`:
what the process holds itself, without the mapped files that the system may drop from its cache.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet
from harness import NEXTSTOP, Timing

READ = "import sys; from datamodules.reading import read_log; read_log(sys.argv[1])"
SCAN_AND_SORT = """
import sys, duckdb
rows = duckdb.read_parquet(sys.argv[1]).select("session_id, item_id, timestamp").order("session_id, timestamp")
for batch in rows.to_arrow_reader(2**20): pass
"""


def write_tiled(log: pd.DataFrame, n_events: int, path: Path) -> None:
    span = (log["timestamp"].max() - log["timestamp"].min()).ceil("D")
    ids = log.filter(["session_id", "user_id"])
    schema = pa.Schema.from_pandas(log)
    with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as file:
        for copy, start in enumerate(range(0, n_events, len(log))):
            own_ids = ids + copy * (ids.max() - ids.min() + 1)
            tile = log.assign(**own_ids, timestamp=log["timestamp"] + copy * span)
            file.write_table(pa.Table.from_pandas(tile.head(n_events - start), schema))


def watched(command: Sequence[object]) -> Timing:
    started = time.perf_counter()
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    return Timing(time.perf_counter() - started, peak / 2**30)


def megabytes(path: Path) -> str:
    return f"{sum(file.stat().st_size for file in [path, *path.rglob('*')] if file.is_file()) / 1e6:,.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--events", type=int, nargs="+", default=[30_000_000, 100_000_000])
    parser.add_argument("--fits", nargs="*", default=["transitions"], help="Such as 'auto --time-limit 20'.")
    arguments = parser.parse_args()
    log = pd.read_parquet(arguments.log)
    print("| Events | Job | Time, memory | Size |\n|---|---|---|---|")
    for n_events in arguments.events:
        with tempfile.TemporaryDirectory() as folder:
            data, lists = Path(folder, "log.parquet"), Path(folder, "lists.parquet")
            write_tiled(log, n_events, data)
            jobs: dict[str, tuple[list[object], Path]] = {
                "DuckDB scans and sorts": ([sys.executable, "-c", SCAN_AND_SORT, data], data),
                "`read_log`": ([sys.executable, "-c", READ, data], data),
            }
            for number, fit in enumerate(arguments.fits):
                run = Path(folder, f"run-{number}")
                words = [*NEXTSTOP, "fit", "--model", *shlex.split(fit), "--data", data, "--out", run]
                jobs[f"`fit --model {fit}`"] = (words, run)
                if fit == "transitions":
                    jobs["`recommend`"] = (
                        [*NEXTSTOP, "recommend", "--run", run, "--data", data, "--out", lists],
                        lists,
                    )
            for name, (command, file) in jobs.items():
                print(f"| {n_events:,} | {name} | {watched(command)} | {megabytes(file)} |", flush=True)


if __name__ == "__main__":
    main()
