"""Networks on baskets with types, weights and targets."""

import runpy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from datamodules.events import Queries
from datamodules.options import IS_TARGET, TYPE, WEIGHT
from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.steps import MAX_EVENTS_IN_REACH, step_starts
from datamodules.validation.metrics import Metric
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
from nextstop.specs import load_spec, with_overrides
from tests.support import PURCHASES, ROOT, baskets, context_in, shrunk
from zoo.networks.model import build_network
from zoo.store import Store

NETWORKS = ["sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf"]
EVENTS = read_log(baskets(), PURCHASES).events
FOLD = split_last(EVENTS)
QUERIES = FOLD.held_out.queries
THOROUGH = {"train.epochs": 20, "batch_size": 50, "train.learning_rate": 0.02}


def config_of(name, overrides):
    if name == "recent_mean":
        config = runpy.run_path(ROOT / "examples" / "recent_mean.py")["RecentMeanConfig"]()
    else:
        config = load_spec(name).config
    return with_overrides(shrunk(config), {"dropout": 0} | overrides)


def every_score(model, queries):
    return model.score(queries, np.tile(np.arange(queries.history.n_items), (len(queries), 1)))


@pytest.fixture(scope="module", params=NETWORKS)
def fitted(request, tmp_path_factory):
    """Without `first_item`, which is one event of a step, and relies on the order that reading gives to steps."""
    config = config_of(request.param, {"train.epochs": 12, "without": ["first_item"]})
    folder = tmp_path_factory.mktemp(request.param)
    return context_in(folder, repeats=True).fit("model", config, FOLD.visible), folder


def test_it_learns_the_favourites_and_finds_them_in_bare_lists_too(fitted):
    for queries in (QUERIES, QUERIES.bare()):
        recall = Metric("recall", 6).of(fitted[0].top_k(queries, 6).items, FOLD.held_out.targets)
        assert recall > 0.4  # chance is 0.1
        np.testing.assert_allclose(every_score(fitted[0], queries).sum(axis=1), 1, rtol=1e-4)


def test_the_order_within_a_step_changes_no_score(fitted):
    history = QUERIES.history
    rows = np.lexsort((np.random.default_rng(0).random(len(history)), np.cumsum(step_starts(history))))
    shuffled = Queries(history.gather(slice(None), rows, history.lengths))
    assert (shuffled.history.items != history.items).mean() > 0.4
    np.testing.assert_allclose(every_score(fitted[0], shuffled), every_score(fitted[0], QUERIES), rtol=1e-3)


def test_the_order_of_a_files_rows_changes_no_score(tmp_path):
    scores = []
    for name, frame in (("sorted", baskets()), ("shuffled", baskets().sample(frac=1, random_state=0))):
        fold = split_last(read_log(frame, PURCHASES).events)
        model = context_in(tmp_path / name).fit("model", config_of("mlp_smf", {"train.epochs": 2}), fold.visible)
        scores.append(model.top_k(fold.held_out.queries, 10).scores)
    assert "first_item" in model.state.features
    np.testing.assert_array_equal(*scores)


def test_types_and_weights_are_used_and_survive_saving(fitted):
    model, folder = fitted
    scores = every_score(model, QUERIES)
    np.testing.assert_array_equal(every_score(Store(folder / "stages").load(model.key), QUERIES), scores)
    assert model.prefers() == {TYPE, WEIGHT, IS_TARGET} and not model.needs()
    for name in model.prefers():
        assert not np.allclose(every_score(model, Queries(QUERIES.history.without_columns([name]))), scores)


def test_unknown_types_read_as_none_and_weights_of_zero_as_equal(fitted):
    history = QUERIES.history
    odd = history.columns | {TYPE: np.full(len(history), 12345), WEIGHT: np.zeros(len(history), np.float32)}
    found = every_score(fitted[0], Queries(replace(history, columns=odd)))
    expected = every_score(fitted[0], Queries(history.without_columns([TYPE, WEIGHT])))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_huge_single_unknown_and_empty_steps_score_together_as_alone(fitted):
    lengths = np.array([3 * MAX_EVENTS_IN_REACH, 1, 4, 2, 0])
    history = EVENTS.gather(np.arange(5), np.arange(lengths.sum()), lengths)
    items = history.items.copy()
    items[-3:] = NO_ITEM
    queries = Queries(replace(history, items=items, times=np.zeros_like(history.times)))
    together = every_score(fitted[0], queries)
    np.testing.assert_allclose(together.sum(axis=1), [1, 1, 1, 0, 0], rtol=1e-4)
    alone = [every_score(fitted[0], queries.take(np.array([row]))) for row in range(5)]
    np.testing.assert_allclose(np.vstack(alone), together, rtol=1e-3)


def test_a_gru_of_one_lag_trains_only_the_weights_that_it_uses():
    config = config_of("gru_ms_smf", {"lags": 1})
    data = SequenceDataModule(EVENTS, config)
    network = build_network(config, data.shape)
    network.training_step(data.step(0, 0)).backward()
    assert all(weight.grad is not None for weight in network.parameters() if weight.requires_grad)


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", [*NETWORKS, "recent_mean"])
def test_every_weight_gets_a_gradient_even_where_there_is_nothing_to_predict(name, loss, repeats):
    config = config_of(name, {"loss": loss, "negatives": 20})
    weightless = replace(EVENTS, columns=EVENTS.columns | {WEIGHT: np.zeros(len(EVENTS), np.float32)})
    for events, rank, world in [(EVENTS, 0, 1), (EVENTS, 999, 1000), (weightless, 0, 1)]:
        data = SequenceDataModule(events, config, repeats=repeats)
        network, step = build_network(config, data.shape), data.step(0, 0, rank, world)
        assert bool(len(step.targets)) == (events is EVENTS and not rank)
        with torch.autocast("cpu", torch.bfloat16, enabled=loss == "sampled"):
            total = network.training_step(step)
        total.backward()
        assert total.isfinite()
        for place, weight in network.named_parameters():
            assert not weight.requires_grad or weight.grad.isfinite().all(), place


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", [*NETWORKS, "recent_mean"])
def test_the_devices_losses_average_to_that_of_the_global_batch(name, loss):
    config = config_of(name, {"loss": loss, "negatives": 20})
    data = SequenceDataModule(EVENTS, config)
    network = build_network(config, data.shape).eval()  # a batch norm goes by its own device's rows
    torch.nn.init.normal_(network.sets.by_kind)
    torch.nn.init.normal_(network.for_targets.weight, std=0.1)
    shares = [network.training_step(data.step(1, 0, rank, 3)) for rank in range(3)]
    torch.testing.assert_close(sum(shares) / 3, network.training_step(data.step(1, 0)))


def test_a_plugins_network_learns_baskets_without_knowing_of_them(tmp_path):
    config = config_of("recent_mean", {"repeat_lags": 0} | THOROUGH)
    model = context_in(tmp_path, repeats=True).fit("model", config, FOLD.visible)
    assert Metric("recall", 6).of(model.top_k(QUERIES, 6).items, FOLD.held_out.targets) > 0.35


@pytest.mark.parametrize("name", NETWORKS)
def test_it_answers_with_the_coming_purchase_and_not_the_coming_view(name, tmp_path):
    firsts = np.random.default_rng(0).integers(5, size=200)
    visits = [("start", "view"), ("viewed", "view"), ("bought", "purchase")]
    rows = [
        (user, f"{item}{first}", day, event, 1)
        for user, first in enumerate(firsts)
        for day, (item, event) in enumerate(visits[:: 1 + user % 2])
    ]
    log = read_log(pd.DataFrame(rows, columns=baskets(1).columns), PURCHASES)
    model = context_in(tmp_path).fit("model", config_of(name, THOROUGH), log.events)
    history = log.events.take(slice(20), np.ones(20, int))
    answers = log.vocabulary.ids[model.top_k(Queries(history), 1).items[:, 0]]
    assert answers.tolist() == [item.replace("start", "bought") for item in log.vocabulary.ids[history.items]]
