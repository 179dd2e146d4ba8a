"""`update`: the grown log equals that of a new fit, and every kind of model takes it in."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as some

import nextstop
from datamodules.logs.merge import merge
from datamodules.options import DataOptions
from datamodules.reading import read_log
from nextstop.specs import load_spec
from tests.support import ROOT, baskets, clicks, command, shrunk

CLICKS = clicks()
SHOP = {"target": "event=purchase", "weight": "quantity"}


def fit(model, data, **options):
    return nextstop.fit(model, data, quiet=True, **{"split": "none"} | options)


def small(name, folder, **changes):
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(shrunk(load_spec(name).config).model_dump(mode="json") | changes))
    return path


def cut(frame, share=0.8):
    is_old = frame["timestamp"] < frame["timestamp"].quantile(share)
    return frame[is_old], frame[~is_old]


def with_launch(frame, item="launched"):
    """From now on `item` follows i1."""
    start = frame["timestamp"].max()
    rows = [(f"late{n}", own, start + 60 * n + step) for n in range(40) for step, own in enumerate(["i0", "i1", item])]
    return pd.DataFrame(rows, columns=frame.columns)


def grown(old, new, options):
    stored = read_log(old, options)
    remembered = DataOptions.model_fields.keys()
    sent = read_log(new, stored.options, vocabulary=stored.vocabulary, remembered=remembered, is_update=True)
    return merge(stored.events, sent), sent.vocabulary


def assert_same_log(merged, vocabulary, whole):
    recoded = replace(merged.events, items=whole.vocabulary.encode(vocabulary.ids)[merged.events.items])
    assert recoded.schema == whole.events.schema
    np.testing.assert_equal(recoded.arrays(), whole.events.arrays())


@pytest.mark.parametrize("pieces", [False, True])
@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (CLICKS, {}),
        (baskets(), {}),
        (baskets(), {"target": ["event=purchase"], "weight": "quantity", "predict": "7d"}),
        (baskets(), {"session_gap": "5d", "predict": "basket"}),
        (CLICKS.assign(user_id=CLICKS["session_id"].str[:3]), {}),
        (CLICKS.assign(user_id=CLICKS["session_id"].str[:3]), {"session_gap": "1h"}),
    ],
)
def test_late_and_resent_events_give_the_log_of_all_events(frame, options, pieces, request):
    if pieces:
        request.getfixturevalue("small_pieces")
    draws = np.random.default_rng(0).random(len(frame))
    is_old = (draws < 0.7) & (frame["item_id"] != "i5")
    merged, vocabulary = grown(frame[is_old], frame[~is_old | (draws < 0.2)], DataOptions(**options))
    assert_same_log(merged, vocabulary, read_log(frame, DataOptions(**options)))
    assert merged.is_new.sum() == (~is_old).sum()
    assert vocabulary.ids[-1] == "i5"
    assert "count once" in merged.notes[0]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(some.lists(some.tuples(some.integers(0, 2), some.integers(0, 3), some.integers(0, 4), some.integers(0, 2))))
def test_any_way_of_sending_the_events_gives_one_log(rows):
    anchors = [(0, 0, -2, 0), (0, 1, -1, 0), (1, 1, -1, 2)]
    frame = pd.DataFrame([*anchors, *rows], columns=["user_id", "item_id", "timestamp", "sent"])
    frame = frame.assign(timestamp=frame["timestamp"] * 60 + 1_700_000_000)
    old, new = (frame[frame["sent"] != other].drop(columns="sent") for other in (2, 0))
    options = DataOptions(predict="basket")
    assert_same_log(*grown(old, new, options), read_log(frame.drop(columns="sent"), options))


@pytest.mark.parametrize(
    ("sent", "n_new"),
    [
        ({"a": "CD", "b": "A", "c": "BB"}, 5),  # what came since
        ({"a": "ABCD", "b": "BAA", "c": "BB"}, 5),  # whole sequences
    ],
)
def test_without_times_a_file_holds_continuations_or_whole_sequences(sent, n_new):
    def frame_of(sequences):
        return pd.DataFrame([(name, item) for name in sequences for item in sequences[name]], columns=["user", "item"])

    whole = frame_of({"a": "ABCD", "b": "BAA", "c": "BB", "d": "AC"})
    merged, vocabulary = grown(frame_of({"a": "AB", "b": "BA", "d": "AC"}), frame_of(sent), DataOptions())
    assert_same_log(merged, vocabulary, read_log(whole))
    assert merged.is_new.sum() == n_new
    again, _ = grown(whole, frame_of(sent), DataOptions())
    assert not again.is_new.any()


def test_a_far_future_time_is_dropped():
    old, new = cut(CLICKS)
    merged, _ = grown(old, new.head(1).assign(timestamp=4_000_000_000), DataOptions())
    assert len(merged.events) == len(old)
    assert "stray" in merged.notes[-1]


def test_a_few_events_after_a_long_pause_are_kept_unless_the_others_go_straight_on():
    old, new = cut(CLICKS, 0.97)
    late = new.assign(timestamp=new["timestamp"] + 200 * 86_400)
    assert grown(old, late, DataOptions())[0].is_new.sum() == len(new)
    assert grown(old, pd.concat([new, late.head(2)]), DataOptions())[0].is_new.sum() == len(new)


def test_a_network_with_a_table_of_its_own_is_fitted_again(tmp_path):
    example = (ROOT / "examples" / "recent_mean.py").read_text()
    own_table = "super().__init__(config, shape)\n        self.own = nn.Parameter(torch.zeros(shape.n_classes))"
    plugin = tmp_path / "own_table.py"
    plugin.write_text("import torch\n" + example.replace("super().__init__(config, shape)", own_table))
    run = fit(ROOT / "examples" / "recent_mean.yaml", CLICKS, epochs=1, plugins=[plugin])
    assert len(run.update(with_launch(CLICKS), quiet=True).model.network.own) == len(run.model.network.own) + 1


@pytest.mark.parametrize(
    "name", ["popularity", "trending", "recent_pairs", "transitions", "item_cf", "buy_again", "similar_users"]
)
def test_updated_counts_are_those_of_a_new_fit(name):
    frame = baskets()
    old, new = cut(frame)
    new = new.replace({"i7": "launched"})
    first = fit(name, old, **SHOP)
    updated = first.update(new, quiet=True)
    kept_choices = [f"half_life={first.model.state.half_life}"] if name in ("trending", "recent_pairs") else []
    anew = fit(name, pd.concat([old, new]), overrides=kept_choices, **SHOP)
    ours, theirs = (run.recommend(frame, 100).set_index(["sequence_id", "item_id"]) for run in (updated, anew))
    pd.testing.assert_series_equal(ours["score"].sort_index(), theirs["score"].sort_index(), rtol=1e-5)


@pytest.mark.parametrize("name", ["sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf"])
def test_a_network_learns_a_new_item_and_forgets_nothing(name, tmp_path):
    run = fit(name, CLICKS, epochs=20, overrides=["train.learning_rate=0.01", "trip_features=false"])
    before = run.recommend([["i0", "i1"]], 60)
    updated = run.update(with_launch(CLICKS), quiet=True, out=tmp_path / "run")
    assert "launched" in updated.recommend([["i0", "i1"]], 2)["item_id"].tolist()
    others = clicks(seed=1).assign(session_id=lambda frame: frame["session_id"] + "x")
    assert updated.evaluate(others)["ndcg@10"] > 0.93 * run.evaluate(others)["ndcg@10"]
    pd.testing.assert_frame_equal(run.recommend([["i0", "i1"]], 60), before)
    pd.testing.assert_frame_equal(nextstop.load(tmp_path / "run").recommend(others), updated.recommend(others))


def item_table(numbers):
    rows = [(f"i{n}", f"brand{n % 7}", f"a {n % 5}x thing in colour{n % 3}", n) for n in numbers]
    return pd.DataFrame(rows, columns=["item_id", "brand", "title", "price"])


@pytest.mark.parametrize("overrides", [[], ["tied=false"], ["content_scale=0.1"], ["user_embedding=true"]])
def test_a_warm_start_begins_where_the_network_was(overrides, tmp_path):
    run = fit("gru_ms_smf", CLICKS, items=item_table(range(60)), epochs=2, overrides=[*overrides, "shortlist=0"])
    added = item_table(range(60, 70)).assign(brand=["new", "newer"] * 5)
    added.astype(str).to_csv(tmp_path / "added.csv", index=False)
    updated = run.update(items=tmp_path / "added.csv", quiet=True)
    queries = run.read(CLICKS, {}, print).queries.take(slice(20))
    candidates = np.tile(np.arange(60), (20, 1))
    later_queries = updated.read(CLICKS, {}, print).queries.take(slice(20))
    before, after = run.model.score(queries, candidates), updated.model.score(later_queries, candidates)
    assert (before.argmax(axis=1) == after.argmax(axis=1)).mean() > 0.9
    assert np.corrcoef(before.ravel(), after.ravel())[0, 1] > 0.99
    assert len(updated.recommend(CLICKS.head(5), 100)) > len(run.recommend(CLICKS.head(5), 100))


def test_item_content_is_remembered_and_added_to(tmp_path):
    old, new = cut(CLICKS)
    spec = tmp_path / "content.yaml"
    spec.write_text("kind: content")
    run = fit(spec, old, items=item_table(range(60))).update(new, quiet=True)
    changed = item_table([3, 60]).assign(title="renamed thing")
    run = run.update(items=changed, quiet=True)
    whole = pd.concat([item_table(n for n in range(60) if n != 3), changed])
    anew = fit(spec, CLICKS, items=whole)
    ours, theirs = (each.recommend(CLICKS, 61).set_index(["sequence_id", "item_id"])["score"] for each in (run, anew))
    pd.testing.assert_series_equal(ours.sort_index(), theirs.sort_index(), atol=1e-5)
    assert run.items.set_index("item_id")["title"]["i3"] == "renamed thing"
    with pytest.raises(nextstop.UsageError, match="has the column 'brand'"):
        run.update(items=changed.drop(columns="brand"))


def test_a_ranker_keeps_its_boosters_until_the_log_has_doubled(tmp_path, capsys):
    frame = clicks(1500)
    old, new = cut(frame, 0.45)
    run = fit(small("auto", tmp_path, fallback=False), old)
    soon, later = cut(new, 0.1)
    updated = run.update(pd.concat([soon, with_launch(soon)]), out=tmp_path / "run")
    assert updated.model.boosted.ensemble.columns == run.model.boosted.ensemble.columns
    assert updated.metrics["facts"]["importances"] == run.metrics["facts"]["importances"]
    assert "launched" in updated.recommend([["i0", "i1"]], 4)["item_id"].tolist()
    pd.testing.assert_frame_equal(nextstop.load(tmp_path / "run").recommend(soon), updated.recommend(soon))
    assert "stale" not in capsys.readouterr().err

    doubled = updated.update(later)
    assert "the log has doubled" in capsys.readouterr().err
    assert doubled.metrics["facts"]["booster_events"] == doubled.items["events"].sum()
    assert doubled.metrics["updates"] == 2


def test_boosters_that_a_source_beats_on_the_new_events_are_trained_again(tmp_path, capsys):
    """At first people go on to the next item, and then they all turn to the commonest one."""
    sources = {name: {"model": {"extends": name}, "candidates": 10} for name in ("transitions", "popularity")}
    spec = small("auto", tmp_path, sources=sources, fallback=False)
    old = clicks(1000).replace({"i31": "i30", "i32": "i30"})
    new = with_launch(old).iloc[:0]
    rows = [(f"late{n}", item, 1_702_000_000 + step) for n in range(200) for step, item in enumerate(["i1", "i30"])]
    fit(spec, old, repeats="allow").update(pd.DataFrame(rows, columns=new.columns))
    assert "on the new events popularity has" in capsys.readouterr().err


def test_the_mean_of_folds_and_a_blend_update_their_parts(tmp_path):
    old, new = cut(CLICKS)
    runs = [fit(name, old, split="folds", folds=2) for name in ("transitions", "popularity")]
    blend = nextstop.blend(runs, tmp_path / "blend", weights=[3, 1])
    updated = blend.update(pd.concat([new, with_launch(CLICKS)]), quiet=True)
    assert updated.metrics["facts"]["weights"] == blend.metrics["facts"]["weights"]
    assert updated.recommend([["i0", "i1"]], 2)["item_id"].isin(["launched"]).any()
    assert updated.metrics["at_fit"] == {"ndcg@10": blend.metrics["ndcg@10"]}
    nextstop.report([updated], tmp_path / "report.html")


def test_the_command_updates_in_place_on_two_devices_and_a_mistake_leaves_the_run_alone(tmp_path):
    old, new = cut(CLICKS.assign(kind="click"))
    new.to_csv(tmp_path / "new.csv", index=False)
    new.drop(columns="kind").to_csv(tmp_path / "bad.csv", index=False)
    path = fit("sasrec", old, epochs=1, where="kind=click", out=tmp_path / "run").path
    update = ["update", "--run", path, "--out", path, "--data"]
    assert "--overwrite" in command(*update, tmp_path / "new.csv", status=2).stderr
    assert "--where kind=click" in command(*update, tmp_path / "bad.csv", "--overwrite", status=2).stderr
    assert nextstop.load(path).items["events"].sum() == len(old)

    done = command(*update, tmp_path / "new.csv", "--overwrite", "--devices", 2, "--accelerator", "cpu")
    assert f"New events: {len(new):,}," in done.stderr
    assert "Updates since its fit: 1." in done.stdout
    run = nextstop.load(path)
    assert run.items["events"].sum() == len(CLICKS)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["bad.csv", "new.csv", "run"]
    with pytest.raises(nextstop.UsageError, match="trained on"):
        run.evaluate(CLICKS.assign(kind="click"))


@pytest.mark.parametrize(
    ("data", "flags", "words"),
    [
        (None, {}, "nothing to add"),
        (CLICKS.drop(columns="timestamp"), {}, "--time timestamp"),
        (CLICKS.assign(timestamp=range(len(CLICKS))), {}, "has dates, and this one plain numbers"),
        (CLICKS, {"predict": "1d"}, "cannot change --predict"),
        (CLICKS, {"epochs": 2}, "Unknown keyword"),
    ],
)
def test_what_cannot_be_added_is_refused(data, flags, words):
    run = fit("popularity", CLICKS)
    with pytest.raises(nextstop.UsageError, match=words):
        run.update(data, **flags)
