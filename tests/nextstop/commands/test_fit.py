"""The printed score and the saved model depend on nothing that they should not."""

import numpy as np
import pandas as pd
import pytest

import nextstop
from datamodules.synthetic import write_synthetic
from nextstop import UsageError
from nextstop.output.text import leaderboard
from nextstop.specs import load_spec
from tests.support import clicks

FRAME = clicks()
WITHOUT_NETWORKS = {"sources.sasrec": None, "sources.xlnet": None, "boosters.catboost.trees": 30, "fallback": False}
DAY = 86_400


def fit(model="auto", data=FRAME, **settings):
    return nextstop.fit(
        model, data, **{"overrides": WITHOUT_NETWORKS if model == "auto" else (), "quiet": True} | settings
    )


def moving_catalogue(n_sequences=700, seed=0):
    """Thirty days on which shoppers choose within one of four topics, among the items of the last three days."""
    random = np.random.default_rng(seed)
    starts, topics = random.uniform(3, 33, n_sequences).repeat(4), random.integers(4, size=n_sequences).repeat(4)
    items = 4 * (starts - random.uniform(0, 3, len(starts))).astype(int) + topics
    times = 1_700_000_000 + (starts * DAY).astype(int) + np.tile(np.arange(4), n_sequences)
    return pd.DataFrame({"session_id": np.arange(n_sequences).repeat(4), "item_id": items, "timestamp": times})


def table_of(items):
    return pd.DataFrame({"item_id": items, "vector": [np.eye(4)[item % 4] + 0.01 for item in items]})


@pytest.mark.parametrize("late", [3 * DAY, 75 * 365 * DAY])
def test_a_stray_time_changes_neither_the_score_nor_the_saved_model(late, capsys):
    frame = moving_catalogue()
    stray = frame.head(1).assign(session_id=-1, timestamp=frame["timestamp"].max() + late)
    clean, dirty = fit(data=frame), fit(data=pd.concat([frame, stray]), quiet=False)
    assert "stray time" in capsys.readouterr().err
    assert dirty.metrics["ndcg@10"] == pytest.approx(clean.metrics["ndcg@10"], abs=0.03)
    assert dirty.model.state.period.end == clean.model.state.period.end
    queries = frame.tail(200)
    lists = [run.recommend(queries, k=3).groupby("sequence_id")["item_id"].agg(set) for run in (clean, dirty)]
    assert np.mean([len(one & other) for one, other in zip(*lists, strict=True)]) > 2


@pytest.mark.parametrize("split", ["time", "last"])
def test_validation_cannot_tell_whether_the_item_table_lists_items_that_never_sell(split):
    frame = moving_catalogue()
    logged = np.unique(frame["item_id"])
    tables = table_of(logged), table_of(np.append(logged, np.arange(1000, 1200)))
    short, long = (fit(data=frame, items=table, split=split) for table in tables)
    assert short.metrics["ndcg@10"] == pytest.approx(long.metrics["ndcg@10"], abs=0.03)
    assert long.items["events"][np.unique(long.held_out()[1].items)[1:]].all()
    assert 1000 in set(long.recommend([[4]], k=1000)["item_id"])


def test_an_item_exists_from_its_date(tmp_path):
    (tmp_path / "content.yaml").write_text("kind: content")
    frame = moving_catalogue()
    first, last = frame["timestamp"].min(), frame["timestamp"].max()
    dates = {1000: first, 1004: last - 60, 1008: last + DAY, 1012: None}
    table = table_of([*np.unique(frame["item_id"]), *dates])
    table["Available From"] = pd.to_datetime(table["item_id"].map(dates), unit="s")
    run = nextstop.load(fit(tmp_path / "content.yaml", frame, items=table, out=tmp_path / "run").path)
    validated = set(run.vocabulary.ids[run.held_out()[1].items[run.held_out()[1].items >= 0]])
    names = set(map(str, dates))
    assert validated & names == {"1000"}
    assert set(run.recommend([[4]], k=1000)["item_id"].astype(str)) & names == {"1000", "1004", "1012"}
    with pytest.raises(UsageError, match="as the log does"):
        fit("popularity", frame, items=table.assign(**{"Available From": 5}))


def test_too_few_queries_give_no_score(capsys, tmp_path):
    run = fit("transitions", FRAME[FRAME["session_id"].isin(["s1", "s2", "s3"])], split="last", quiet=False)
    assert "No score is given" in capsys.readouterr().err
    assert "ndcg@10" not in run.metrics and "not validated" in leaderboard(run.metrics)
    assert len(run.recommend(["i4"], k=3)) == 3
    nextstop.report([run], tmp_path / "report.html")


def test_an_interval_has_a_width_even_if_every_query_is_right():
    steps = pd.DataFrame({"session_id": np.arange(20).repeat(4), "item_id": np.resize(list("abcdbcda"), 80)})
    row = fit("last_stop", steps).metrics["leaderboard"]["last_stop"]
    assert row["scores"]["ndcg@10"] == 1 and row["interval"] == pytest.approx((0.85, 1))


def test_auto_is_the_same_model_on_trips():
    xlnet = load_spec("auto").config.sources["xlnet"].model
    assert (xlnet.reverse, xlnet.rare) == (False, 0) and None not in (xlnet.mask_rate, xlnet.embed_counts)


@pytest.mark.parametrize(("sequence", "named"), [("trip_id", True), ("stripe_customer_id", False)])
def test_the_plan_names_reversal_and_the_cut_of_rare_items(sequence, named, capsys):
    frame = FRAME.assign(item_id=FRAME["item_id"].mask(FRAME.index == 0, "rare")).rename(
        columns={"session_id": sequence}
    )
    run = fit("mlp_smf", frame, sequence=sequence, epochs=1, split="none", quiet=False)
    said = capsys.readouterr().err
    assert ("Reversed copies" in said, "Rare items, 1 with" in said) == (named, named)
    assert ("rare" in set(run.recommend(["i1"], k=100)["item_id"])) != named


def test_under_the_time_split_a_trips_later_stops_are_unknown(tmp_path):
    write_synthetic(tmp_path / "trips", 600, 0)
    run = fit("mlp_smf", tmp_path / "trips", split="time", epochs=1)
    assert run.metrics["label"] == "time-safe"
    assert not {"trip_length", "remaining", "trip_days"} & set(run.model.state.features)
    assert len(run.recommend(tmp_path / "trips"))


def test_a_stop_outside_the_vocabulary_still_counts_as_a_stop(tmp_path):
    write_synthetic(tmp_path / "trips", 600, 0)
    trips = pd.read_csv(tmp_path / "trips" / "test_set.csv", dtype=str)
    second = trips.groupby("utrip_id").cumcount() == 1
    without_counts = {"without": ["p_month", "p_month_region", "p_week", "p_week_region"], "rare": 30}
    run = fit("mlp_smf", tmp_path / "trips", split="none", epochs=1, overrides=without_counts)
    rare = run.vocabulary.ids[run.items["events"].argmin()]
    lists = [run.recommend(trips.assign(city_id=trips["city_id"].mask(second, city))) for city in (rare, "unheard")]
    pd.testing.assert_frame_equal(*lists)


def test_a_mappings_keys_are_sequence_ids():
    run = fit("sasrec", split="none", epochs=3, overrides={"user_embedding": True})
    own = FRAME[FRAME["session_id"] == "s7"]
    pd.testing.assert_frame_equal(run.recommend({"s7": own["item_id"].tolist()}), run.recommend(own))
