"""Baskets, windows and purchases against the rules that a shop would write, scored from outside.

It calls the command line, and makes its splits and scores with pandas alone, so it shares no code with what it judges.

    python benchmarks/baskets.py retail online_retail.csv.gz --out DIR [--days 30]
    python benchmarks/baskets.py tafeng tafeng.parquet --test-users tafeng_test_users.csv --out DIR
    python benchmarks/baskets.py deskdrop deskdrop.csv.gz --out DIR [--live | --days 7]

Other arguments, such as `--model buy_again`, go to `fit`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from live import through_server

CLI = [sys.executable, str(Path(__file__).parent.parent / "cli.py")]
K = 10
RETAIL_CUT = pd.Timestamp("2011-10-01")
DESKDROP_SHARE = 0.8
"""Of Deskdrop's events, the oldest so many are fitted on."""


def command(*words: str | Path) -> None:
    subprocess.run([*CLI, *words], check=True)


def fit(train: pd.DataFrame, folder: Path, flags: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    train.to_parquet(folder / "train.parquet", index=False)
    started = time.time()
    words = ["fit", "--model", "auto", "--split", "none", "--overwrite", *flags]
    command(*words, "--data", folder / "train.parquet", "--out", folder / "run")
    print(f"{folder.name}: fitted in {time.time() - started:.0f} s")


def served(later: pd.DataFrame, truth: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """The top K of the folder's run, from a server that is sent the later events up to each user's targets."""

    def for_server(log: pd.DataFrame) -> pd.DataFrame:
        dated = log.assign(time=pd.to_datetime(log["time"], unit="s"))
        return dated.rename(columns={"user": "sequence"}).sort_values("time", kind="stable")

    queries = for_server(truth.drop_duplicates("user"))
    with tempfile.TemporaryDirectory() as scratch:
        lists = through_server(for_server(later), queries, folder / "run", Path(scratch, "events.db"))
    top = pd.DataFrame({"user": queries["sequence"], "item": [items[:K] for items in lists]})
    return top.explode("item").astype({"item": truth["item"].dtype})


def recommendations(train: pd.DataFrame, histories: pd.DataFrame, folder: Path, flags: Sequence[str]) -> pd.DataFrame:
    """Fits on one log, and gives the top K after each history of the other, as `user, item`."""
    fit(train, folder, flags)
    histories.to_parquet(folder / "histories.parquet", index=False)
    recommend = ["recommend", "--run", str(folder / "run"), "--k", str(K)]
    command(*recommend, "--data", folder / "histories.parquet", "--out", folder / "lists.parquet")
    return pd.read_parquet(folder / "lists.parquet").rename(columns={"sequence_id": "user", "item_id": "item"})


def own_items(histories: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """The rule: each user's top K by `count`, `latest` or `popularity`, completed with the commonest items."""
    own = histories.groupby(["user", "item"])["time"].agg(count="size", latest="max").reset_index()
    own["popularity"] = own.groupby("item")["count"].transform("sum")
    own = own.sort_values(list(by), ascending=False, kind="stable")
    commonest = pd.DataFrame({"item": histories["item"].value_counts().index[: 2 * K]})
    filling = histories[["user"]].drop_duplicates().merge(commonest, how="cross")
    return pd.concat([own, filling]).drop_duplicates(["user", "item"]).groupby("user").head(K)


def most_bought(histories: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Most counts are small, so it matters what breaks their ties."""
    return {f"most bought, then {tie}": own_items(histories, ["count", tie]) for tie in ("latest", "popularity")}


def scores(lists: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """A row a user of `truth`. `lists` has each user's items in order."""
    truth = truth[["user", "item"]].drop_duplicates()
    sizes = truth.groupby("user").size()
    hits = lists[["user", "item"]].assign(rank=lists.groupby("user").cumcount().to_numpy() + 1).merge(truth)
    n_hits = hits.groupby("user").size().reindex(sizes.index, fill_value=0)
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum().reindex(sizes.index, fill_value=0)
    ideals = np.cumsum(1 / np.log2(np.arange(2, K + 2)))[sizes.clip(upper=K) - 1]
    return pd.DataFrame({"precision": n_hits / K, "recall": n_hits / sizes, "ndcg": gains / ideals})


def compare(lists: Mapping[str, pd.DataFrame], truth: pd.DataFrame, metric: str) -> pd.Series:
    """Prints every score, and the first entry's lead in `metric` with a paired bootstrap interval. Returns its own."""
    by_name = {name: scores(own, truth) for name, own in lists.items()}
    first = next(iter(by_name.values()))
    resamples = np.random.default_rng(0).integers(len(first), size=(2000, len(first)))
    print(f"{len(first):,} queries")
    for name, own in by_name.items():
        line = f"{name:<30}" + "  ".join(f"{column}@{K} {value:.4f}" for column, value in own.mean().items())
        if own is not first:
            low, high = np.quantile((first - own)[metric].to_numpy()[resamples].mean(axis=1), [0.025, 0.975])
            line += f"  lead in {metric} {low:+.4f} to {high:+.4f}, {first[metric].mean() / own[metric].mean():.2f}x"
        print(line, flush=True)
    return first.mean()


def first_steps(events: pd.DataFrame) -> pd.DataFrame:
    return events[events["time"] == events.groupby("user")["time"].transform("min")]


def last_steps(events: pd.DataFrame) -> pd.DataFrame:
    return events[events["time"] == events.groupby("user")["time"].transform("max")]


def retail(arguments: argparse.Namespace, flags: list[str]) -> None:
    """Each returning customer's first basket after the cut, or all that they buy in so many days."""
    lines = pd.read_csv(arguments.data, dtype={"StockCode": str}, parse_dates=["InvoiceDate"])
    lines = lines[(lines["Quantity"] > 0) & lines["CustomerID"].notna() & lines["StockCode"].str.match(r"\d")]
    columns = {"user": lines["CustomerID"].astype(int), "item": lines["StockCode"], "time": lines["InvoiceDate"]}
    events = pd.DataFrame(columns).drop_duplicates()
    train = events[events["time"] < RETAIL_CUT]
    later = events[(events["time"] >= RETAIL_CUT) & events["user"].isin(train["user"])]
    truth = first_steps(later)
    if arguments.days:
        truth = later[later["time"] < RETAIL_CUT + pd.Timedelta(days=arguments.days)]
    lists = recommendations(train, train, arguments.out / "retail", flags)
    compare({"model": lists, **most_bought(train)}, truth, "precision")


def tafeng(arguments: argparse.Namespace, flags: list[str]) -> None:
    """In each fold the listed users' last baskets are the test. Folds with the same users are fitted once."""
    events = pd.read_parquet(arguments.data).rename(columns={"user_id": "user", "item_id": "item", "basket": "time"})
    folds = pd.read_csv(arguments.test_users).groupby("fold")["user_id"].agg(frozenset)
    means = {}
    for number, users in folds.drop_duplicates().items():
        truth = last_steps(events[events["user"].isin(users)])
        train = events.drop(truth.index)
        histories = train[train["user"].isin(users)]
        lists = recommendations(train, histories, arguments.out / f"tafeng-{number}", flags)
        means[users] = compare({"model": lists, **most_bought(train)}, truth, "recall")
    print(f"Mean of {len(folds)} folds:", pd.DataFrame([means[users] for users in folds]).mean().round(4).to_dict())


def deskdrop_split(events: pd.DataFrame, arguments: argparse.Namespace) -> tuple[pd.DataFrame, ...]:
    """The training events, the histories and the truth.

    The truth is each user's last step with more than a view, or the first after a cut, or all of some days from it.
    """
    cut = events["time"].quantile(DESKDROP_SHARE)
    before = events[events["time"] < cut]
    targets = events[events["type"] != "VIEW"]
    later = targets[targets["time"] >= cut]
    if arguments.days:
        return before, before, later[later["time"] < cut + arguments.days * 86_400]
    truth = first_steps(later) if arguments.live else last_steps(targets)
    asked_at = events["user"].map(truth.groupby("user")["time"].first())
    train = before if arguments.live else events[~(events["time"] >= asked_at)]
    return train, events[events["time"] < asked_at], truth


def deskdrop(arguments: argparse.Namespace, flags: list[str]) -> None:
    """Every type but views is a target. The model is fitted with the views, and without them."""
    names = {"personId": "user", "contentId": "item", "timestamp": "time", "eventType": "type"}
    events = pd.read_csv(arguments.data).rename(columns=names)[list(names.values())].drop_duplicates()
    train, histories, truth = deskdrop_split(events, arguments)
    truth = truth[truth["user"].isin(histories["user"])]

    def targets_of(log: pd.DataFrame) -> pd.DataFrame:
        return log[log["type"] != "VIEW"]

    def lists_of(name: str, view: Callable[[pd.DataFrame], pd.DataFrame], *own_flags: str) -> pd.DataFrame:
        folder, all_flags = arguments.out / name, [*flags, "--repeats", "allow", *own_flags]
        if not arguments.live:
            return recommendations(view(train), view(histories), folder, all_flags)
        fit(view(train), folder, all_flags)
        return served(view(events.drop(train.index)), truth, folder)

    alone = lists_of("deskdrop-alone", targets_of)
    # A user with views alone has no history there, and gets the targets that were commonest lately.
    latest = targets_of(train).nlargest(len(targets_of(train)) // 50 + K, "time")["item"].value_counts().index[:K]
    strangers = truth.loc[~truth["user"].isin(alone["user"]), ["user"]].drop_duplicates()
    lists = {
        "model": lists_of("deskdrop", lambda log: log, "--target", "type!=VIEW"),
        "on the targets alone": pd.concat([alone, strangers.merge(pd.DataFrame({"item": latest}), how="cross")]),
        "latest viewed first": own_items(histories[histories["type"] == "VIEW"], ["latest"]),
    }
    compare(lists, truth, "ndcg")


def main() -> None:
    logs = {"retail": retail, "tafeng": tafeng, "deskdrop": deskdrop}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("log", choices=logs)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--days", type=int, help="Predict a window from the cut, and not a step.")
    parser.add_argument("--test-users", type=Path, help="TaFeng: a table of fold and user_id.")
    parser.add_argument("--live", action="store_true", help="Deskdrop: the first targets after a cut, from a server.")
    arguments, flags = parser.parse_known_args()
    if arguments.days:
        flags += ["--predict", f"{arguments.days}d"]
    logs[arguments.log](arguments, flags)


if __name__ == "__main__":
    main()
