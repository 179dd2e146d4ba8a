from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.trainer.connectors.data_connector import warning_cache

import nextstop
from datamodules.batches import make_batch
from datamodules.events import Events, Queries
from datamodules.network_inputs.packing import Packing, Windows
from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from tests.support import clicks, context_in, shrunk
from zoo.networks import scoring
from zoo.networks.model import build_network

NETWORKS = ["sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf"]
EVENTS, TRIPS = read_log(clicks()).events, read_log(None).events.take(np.arange(400))


def config_of(name, *overrides):
    return shrunk(load_spec(name, overrides).config)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_trains_with_its_datamodule_in_a_plain_trainer(name, tmp_path, recwarn):
    warning_cache.clear()  # Lightning gives each warning once in a process
    config = config_of(name, "dropout=0")
    data = SequenceDataModule(TRIPS, config)
    network = build_network(config, data.shape)
    before = network.training_step(data.step(0, 0)).item()
    Trainer(max_epochs=6, default_root_dir=tmp_path, accelerator="cpu").fit(network, data)
    assert network.training_step(data.step(0, 0)).item() < before - 0.2
    assert not [warning for warning in recwarn if "overridden" in str(warning.message)]


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", NETWORKS)
def test_it_learns_what_follows_what(name, loss, tmp_path):
    fold = split_last(EVENTS)
    config = load_spec(name, ["width=32", "dropout=0.1", f"loss={loss}", "negatives=30", "train.epochs=20"]).config
    model = context_in(tmp_path).fit(name, config, fold.visible)
    assert Metric("hr", 4).of(model.top_k(fold.held_out.queries, 4).items, fold.held_out.targets) > 0.6


@pytest.mark.parametrize("name", NETWORKS)
def test_later_events_and_other_windows_do_not_alter_a_causal_output(name):
    config = config_of(name, "objective=causal")
    data = SequenceDataModule(TRIPS, config)
    network = build_network(config, data.shape).eval()
    windows = Windows.tiling(TRIPS.offsets[:20] + 1, TRIPS.offsets[1:21], 50)
    rows = Packing.of(windows.lengths).fill(windows)
    watched = (rows.steps >= TRIPS.offsets[5]) & (rows.steps <= TRIPS.offsets[5] + 2)

    def outputs(kept):
        tokens = np.where(kept, data.encoded.tokens, 0)
        return network(make_batch(data.encoder, data.encoded._replace(tokens=tokens), rows, watched))

    events = np.arange(len(data.encoded.tokens))
    earlier = (events >= TRIPS.offsets[5]) & (events < TRIPS.offsets[5] + 2)
    torch.testing.assert_close(outputs(earlier), outputs(True))
    assert not torch.allclose(outputs(False), outputs(True))


@pytest.mark.parametrize("name", NETWORKS)
def test_many_queries_on_threads_are_ranked_as_each_alone(name, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(scoring, "SLOTS_ON_CPU", 400)
    monkeypatch.setattr(scoring, "CELLS_ON_CPU", 2000)
    fold = split_last(EVENTS)
    model = context_in(tmp_path).fit(name, config_of(name, "train.epochs=1"), fold.visible)
    together = model.top_k(fold.held_out.queries, 5)
    for row in range(0, len(fold.held_out), 17):
        alone = model.top_k(fold.held_out.queries.take(slice(row, row + 1)), 5)
        np.testing.assert_allclose(alone.scores[0], together.scores[row], rtol=1e-4)
    assert torch.get_num_threads() == 2


def test_an_item_that_is_only_a_target_leaves_no_trace(tmp_path):
    frame = clicks()
    changed = frame.copy()
    last = ~frame["session_id"].duplicated(keep="last")
    changed.loc[last, "item_id"] = "new-" + frame.loc[last, "session_id"]
    lists = []
    for log in (frame, changed):
        run = nextstop.fit("sasrec", log, split="last", overrides=["width=16", "train.max_epochs=3"], quiet=True)
        ranking = run.held_out()[1]
        lists.append((run.vocabulary.ids[ranking.items[:, :20]], ranking.scores[:, :20]))
    assert run.metrics["unseen_targets"] == 1 and run.metrics["hr@50"] == 0
    np.testing.assert_array_equal(lists[0][0], lists[1][0])
    np.testing.assert_array_equal(lists[0][1], lists[1][1])


def test_rare_items_share_one_id_and_are_never_recommended(tmp_path):
    model = context_in(tmp_path).fit("mlp", load_spec("mlp_smf", ["rare=30", "train.epochs=1"]).config, EVENTS)
    rare = np.flatnonzero(EVENTS.counts <= 30)
    items, scores = model.top_k(Queries(Events.from_lists([rare[:1], rare[1:2]], EVENTS.n_items)), EVENTS.n_items)
    assert not np.isin(items, rare).any() and (items[:, 0] >= 0).all()
    np.testing.assert_allclose(scores[0], scores[1], rtol=1e-5)


def test_content_lets_an_item_without_events_be_recommended(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(EVENTS.n_items + 1, 32)).astype(np.float32) / 32**0.5
    vectors[-1] = vectors[7]
    schema = EVENTS.schema.model_copy(update={"n_items": len(vectors)})
    events = replace(EVENTS, schema=schema, content={"vectors": vectors})
    model = context_in(tmp_path).fit("sasrec", load_spec("sasrec", ["train.epochs=15"]).config, events)
    queries = split_last(events).held_out.queries
    scores = model.score(queries, np.tile([7, len(vectors) - 1], (len(queries), 1)))
    assert np.corrcoef(scores.T)[0, 1] > 0.7


def test_declared_side_columns_are_used_and_then_needed():
    frame = clicks()
    frame["hint"] = frame["item_id"]  # as good as a column that is known beforehand can be
    frame["price"] = frame["item_id"].str[1:].astype(float)
    features = {"features": {"hint": {"kind": "categorical", "known": True}, "price": {"kind": "numeric"}}}
    run = nextstop.fit("mlp_smf", frame, split="last", epochs=15, overrides=features, quiet=True)
    assert run.metrics["mrr@10"] > 0.9
    with pytest.raises(nextstop.UsageError, match=r"coming\.hint"):
        run.recommend(["i1", "i2"])
    asked = pd.DataFrame({"session_id": "a", "item_id": ["i1", None], "hint": ["i1", "i3"], "price": [1, None]})
    assert run.recommend(asked, k=1)["item_id"].tolist() == ["i3"]


@pytest.mark.parametrize("name", NETWORKS)
def test_it_learns_to_go_back_to_any_item(name, tmp_path):
    pairs = np.random.default_rng(0).integers(3000, size=(600, 2))
    events = Events.from_lists(np.tile(pairs, 3), 3000)
    model = context_in(tmp_path, repeats=True).fit(name, config_of(name, "train.epochs=2").with_epochs(12), events)
    unmet = np.column_stack([pairs[:50, 0], pairs[50:100, 1]])
    queries = Queries(Events.from_lists(np.tile(unmet, 2), 3000))
    assert (model.top_k(queries, 1).items[:, 0] == unmet[:, 0]).mean() > 0.8
    np.testing.assert_allclose(model.score(queries, np.tile(np.arange(3000), (50, 1))).sum(axis=1), 1, rtol=1e-4)


def test_a_regular_user_helps_but_is_not_needed():
    frame = clicks(600, longest=5)
    user = frame["session_id"].str[1:].astype(int) % 20
    frame["item_id"] = frame["item_id"].where(frame["session_id"].duplicated(keep="last"), "home" + user.astype(str))
    run = nextstop.fit(
        "mlp_smf", frame.assign(person=user), user="person", split="folds", folds=2, epochs=40, quiet=True
    )
    bare = run.metrics["leaderboard"]["mlp_smf on bare lists of items"]["scores"]
    assert run.metrics["hr@4"] > bare["hr@4"] + 0.3 and len(run.recommend(["i1"])) == 10
