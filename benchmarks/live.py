"""A run that is kept fresh, scored from outside on the last event of sequences that go on after a cut.

    python benchmarks/live.py LOG --cut TIME --out DIR [--every 1h] [--load 60] [further arguments of fit]

LOG has a column each for the sequence, the item and a date. The run is fitted before the cut, unless DIR has it.
The later events then go to a server as they happen or, with `--every`, to `update`. `--load` sends them at 5,000 a
second for so many seconds, and times the answers meanwhile. Splits and scores are made with pandas alone.
"""

import argparse
import itertools
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
from harness import NEXTSTOP, timed
from serving import serving

K = 20
WINDOWS = ("5min", "15min", "1h", "3h", "1D", "7D")
RATE, BATCH = 5000, 1000

type Lists = list[list[str]]


def as_json(events: pd.DataFrame) -> list[dict]:
    return events.assign(time=events["time"].dt.strftime("%Y-%m-%dT%H:%M:%S.%f")).to_dict("records")


def client_for(port: int) -> httpx.Client:
    hooks = {"response": [httpx.Response.raise_for_status]}
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, event_hooks=hooks)


def through_server(later: pd.DataFrame, queries: pd.DataFrame, run: Path, journal: Path) -> Lists:
    """Before each query the server is sent all that happened before its time."""
    records = as_json(later)
    lists, sent = [], 0
    with serving(run, "--events", journal) as (port, _), client_for(port) as client:
        for sequence, stop in zip(queries["sequence"], later["time"].searchsorted(queries["time"]), strict=True):
            for batch in itertools.batched(records[sent:stop], BATCH):
                client.post("/events", json={"events": batch})
            sent = stop
            lists.append(client.post("/recommend", json={"sequence": sequence, "k": K}).json()["items"])
    return lists


def through_updates(events: pd.DataFrame, queries: pd.DataFrame, starts: pd.DatetimeIndex, folder: Path) -> Lists:
    run, table, out = (folder / "scratch" / name for name in ("run", "table.parquet", "lists.parquet"))
    shutil.copytree(folder / "run", run)
    histories = events[events["time"] < events["sequence"].map(queries.set_index("sequence")["time"])]
    lists: dict[str, list[str]] = {}
    seconds = []
    for start, end in itertools.pairwise(starts):
        asking = queries["sequence"][queries["time"].between(start, end, "left")]
        if len(asking):
            histories[histories["sequence"].isin(asking)].to_parquet(table, index=False)
            timed([*NEXTSTOP, "recommend", "--run", run, "--data", table, "--k", K, "--out", out])
            lists |= pd.read_parquet(out).groupby("sequence_id")["item_id"].agg(list).to_dict()
        new = events[events["time"].between(start, end, "left")]
        if len(new) and end < starts[-1]:
            new.to_parquet(table, index=False)
            seconds.append(
                timed([*NEXTSTOP, "update", "--run", run, "--data", table, "--out", run, "--overwrite"]).seconds
            )
    print(f"{len(seconds)} updates: median {np.median(seconds):.0f} s, longest {max(seconds):.0f} s")
    return [lists[sequence] for sequence in queries["sequence"]]


def popular_lately(events: pd.DataFrame, queries: pd.DataFrame, moments: pd.Series, window: str) -> Iterator[list[str]]:
    """The rule: the commonest items in the window before each moment, without those that the sequence has had."""
    codes, ids = events["item"].factorize()
    earlier = events[events["time"] < events["sequence"].map(queries.set_index("sequence")["time"])]
    seen = earlier.groupby("sequence")["item"].agg(set)
    starts, stops = (events["time"].searchsorted(edge) for edge in (moments - pd.Timedelta(window), moments))
    ids, times = ids.to_numpy(), zip(starts, stops, strict=True)
    for sequence, (start, stop) in zip(queries["sequence"], times, strict=True):
        commonest = np.argsort(-np.bincount(codes[start:stop]))[: K + len(seen[sequence])]
        yield [item for item in ids[commonest] if item not in seen[sequence]][:K]


def gains(lists: Lists, queries: pd.DataFrame) -> np.ndarray:
    pairs = zip(lists, queries["item"], strict=True)
    return np.array([1 / np.log2(items.index(item) + 2) if item in items else 0 for items, item in pairs])


def under_load(later: pd.DataFrame, seconds: int, folder: Path) -> None:
    """The later events go round again, under new ids and times, for as long as it takes."""
    span = later["time"].max() - later["time"].min()
    rounds = [
        later.assign(sequence=later["sequence"] + f"/{number}", time=later["time"] + number * span)
        for number in range(seconds * RATE // len(later) + 1)
    ]
    events = pd.concat(rounds)[: seconds * RATE]
    bodies = [
        httpx.Request("POST", "/", json={"events": as_json(events[at : at + BATCH])}).read()
        for at in range(0, len(events), BATCH)
    ]
    memory: list[float] = []
    latencies = []
    with serving(folder / "run", "--events", folder / "scratch" / "load.db") as (port, server):

        def send() -> float:
            started = time.time()
            with client_for(port) as client:
                for number, body in enumerate(bodies):
                    time.sleep(max(started + number * BATCH / RATE - time.time(), 0))
                    client.post("/events", content=body, headers={"Content-Type": "application/json"})
                    memory.append(server.memory_info().rss / 2**20)
            return len(events) / (time.time() - started)

        with ThreadPoolExecutor(1) as pool, client_for(port) as client:
            sender = pool.submit(send)
            for number in itertools.takewhile(lambda _: not sender.done(), itertools.count()):
                sequence = events["sequence"].iloc[max(len(memory) - 1, 0) * BATCH + number % BATCH]
                latencies.append(client.post("/recommend", json={"sequence": sequence}).elapsed.total_seconds())
    median, p99 = np.percentile(latencies, [50, 99]) * 1e3
    quarters = ", ".join(f"{part.max():.0f}" for part in np.array_split(np.array(memory), 4))
    print(
        f"{sender.result():,.0f} events a second; {len(latencies):,} answers, median {median:.1f} ms, p99 {p99:.1f} ms"
    )
    print(f"Peak memory by quarter: {quarters} MB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("log", type=Path)
    parser.add_argument("--cut", type=pd.Timestamp, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--queries", type=int, default=10_000, help="The size of the seeded sample that is scored.")
    parser.add_argument("--every", type=pd.Timedelta)
    parser.add_argument("--load", type=int)
    arguments, further = parser.parse_known_args()
    folder, cut = arguments.out, arguments.cut
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    (folder / "scratch").mkdir(parents=True)
    events = pd.read_parquet(arguments.log).set_axis(["sequence", "item", "time"], axis=1)
    events = events.astype({"sequence": str, "item": str}).sort_values("time", kind="stable", ignore_index=True)
    later = events[events["time"] >= cut]
    if not (folder / "run").exists():
        events[events["time"] < cut].to_parquet(folder / "train.parquet", index=False)
        fit = timed(
            [*NEXTSTOP, "fit", "--split", "none", "--data", folder / "train.parquet", "--out", folder / "run", *further]
        )
        print(f"fit took {fit.seconds:.0f} s and {fit.peak_gb:.1f} GB", flush=True)
    if arguments.load:
        under_load(later, arguments.load, folder)
        return

    last = later.drop_duplicates("sequence", keep="last")
    last = last[last["time"] > last["sequence"].map(events.groupby("sequence")["time"].min())]
    queries = last.sample(min(arguments.queries, len(last)), random_state=0).sort_index()
    moments = queries["time"]
    if arguments.every:
        starts = pd.date_range(cut, later["time"].max() + arguments.every, freq=arguments.every)
        moments = pd.Series(starts[starts.searchsorted(moments, side="right") - 1])
        own = gains(through_updates(events, queries, starts, folder), queries)
    else:
        own = gains(through_server(later, queries, folder / "run", folder / "scratch" / "events.db"), queries)
    rules = {window: gains(list(popular_lately(events, queries, moments, window)), queries) for window in WINDOWS}
    window = max(rules, key=lambda name: rules[name].mean())
    best = rules[window].mean()
    margin = 1.96 * own.std() / np.sqrt(len(own))
    print(f"{len(own):,} of {len(last):,} queries: ndcg@{K} {own.mean():.4f} ± {margin:.4f}")
    print(f"Popular in the last {window}, the best window: {best:.4f} ({own.mean() / best:.2f}x)")


if __name__ == "__main__":
    main()
