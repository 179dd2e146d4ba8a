"""`update` beside a new fit: their scores on what follows, and the time of each whole command.

    python benchmarks/updates.py LOG --out DIR [--updates 1 10] [further arguments of fit, such as --model auto]

LOG has three columns: the sequence, the item and the time. Both sides learn from its first nine tenths, which the
updates reach in steps of 5%. Each sequence that goes on gives one query, for its next step, scored with pandas alone.
"""

import argparse
from pathlib import Path

import pandas as pd
from baskets import compare, first_steps
from harness import NEXTSTOP, timed

KNOWN_SHARE = 0.9
GROWTH = 1.05


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("log", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--updates", type=int, nargs="+", default=[1, 10])
    arguments, further = parser.parse_known_args()
    folder = arguments.out
    folder.mkdir(parents=True, exist_ok=True)
    events = (pd.read_parquet if arguments.log.suffix == ".parquet" else pd.read_csv)(arguments.log)
    events = events.set_axis(["user", "item", "time"], axis=1)

    def known(updates_left: int) -> pd.Series:
        return events["time"] < events["time"].quantile(KNOWN_SHARE / GROWTH**updates_left)

    def written(chosen: pd.Series) -> Path:
        events[chosen].to_parquet(folder / "events.parquet", index=False)
        return folder / "events.parquet"

    def fit(name: str, updates_left: int) -> float:
        flags = ["--split", "none", "--data", written(known(updates_left)), "--out", folder / name, *further]
        return timed([*NEXTSTOP, "fit", *flags]).seconds

    def update(name: str, updates_left: int) -> float:
        new = written(known(updates_left) & ~known(updates_left + 1))
        flags = ["--run", folder / name, "--out", folder / name, "--overwrite", "--data", new]
        return timed([*NEXTSTOP, "update", *flags]).seconds

    returning = events["user"].isin(events["user"][~known(0)])
    truth = first_steps(events[~known(0) & events["user"].isin(events["user"][known(0)])])

    def lists(name: str) -> pd.DataFrame:
        flags = ["--run", folder / name, "--data", written(known(0) & returning), "--out", folder / "lists.parquet"]
        timed([*NEXTSTOP, "recommend", *flags])
        return pd.read_parquet(folder / "lists.parquet").rename(columns={"sequence_id": "user", "item_id": "item"})

    fit_seconds = fit("new", 0)
    anew = lists("new")
    for count in arguments.updates:
        name = f"updates-{count}"
        fit(name, count)
        stale = lists(name)
        seconds = [update(name, updates_left) for updates_left in reversed(range(count))]
        print(f"\nUpdates: {count}. The last took {seconds[-1]:.0f} s, the longest {max(seconds):.0f} s, ", end="")
        print(f"and a new fit {fit_seconds:.0f} s.")
        compare({"updated": lists(name), "new fit": anew, "not updated": stale}, truth, "ndcg")


if __name__ == "__main__":
    main()
