"""Every built-in spec meets the one contract."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from datamodules.events import Events, Queries
from datamodules.options import Column
from datamodules.reading import read_log
from datamodules.validation.metrics import Metric, ranks_of
from datamodules.validation.splits import split_last
from datamodules.vocabulary import NO_ITEM
from nextstop.specs import built_in, dump_spec, load_spec, with_overrides
from ranking.retrievers.config import ContentConfig, RecentConfig
from sweeps.space import extremes, space_of
from tests.support import PURCHASES, baskets, clicks, context_in, shrunk
from zoo.networks.config import NetworkConfig
from zoo.store import Store

FOLDS = {
    "clicks": split_last(read_log(clicks()).events),
    "baskets": split_last(read_log(baskets(), PURCHASES).events),
}
N_ITEMS, K = 60, 10


@pytest.fixture(scope="module", params=FOLDS)
def fold(request):
    return FOLDS[request.param]


@pytest.fixture(scope="module")
def queries(fold):
    return fold.held_out.queries.take(np.arange(40))


@pytest.fixture(scope="module", params=list(built_in()))
def fitted(request, fold, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp(request.param), shrunk(load_spec(request.param).config)
    return context_for(fold, folder).fit("model", config, fold.visible), config, folder


def context_for(fold, folder):
    """Baskets are bought again."""
    return context_in(folder, repeats=fold.visible.goal.steps)


def test_lists_are_full_distinct_ordered_and_unseen(fitted, queries):
    items, scores = fitted[0].top_k(queries, K)
    assert (np.diff(scores, axis=1) <= 0).all() and np.isfinite(scores).all()
    for row, seen in zip(items, np.split(queries.history.items, queries.history.offsets[1:-1]), strict=True):
        assert len(set(row) - set([] if fitted[0].catalogue.repeats else seen) - {NO_ITEM}) == K


def test_scoring_candidates_agrees_with_the_top_k(fitted, queries):
    items, scores = fitted[0].top_k(queries, 3)
    np.testing.assert_allclose(fitted[0].score(queries, items), scores, rtol=1e-4, atol=1e-6)
    assert np.isneginf(fitted[0].score(queries, np.full((len(queries), 1), NO_ITEM))).all()


def test_a_query_scores_the_same_alone_and_in_any_batch(fitted, queries):
    together = fitted[0].top_k(queries, K)
    for rows in ([7], [31, 2, 7], np.arange(len(queries))[::-1]):
        items, scores = fitted[0].top_k(queries.take(np.array(rows)), K)
        np.testing.assert_allclose(scores, together.scores[rows], rtol=1e-3, atol=1e-6)
        assert (items == together.items[rows]).mean() > 0.97  # rounding may swap two that all but tie


def test_a_reloaded_model_recommends_the_same(fitted, queries):
    model, _, folder = fitted
    loaded = Store(folder / "stages").load(model.key)
    assert loaded is not model
    np.testing.assert_array_equal(loaded.top_k(queries, K), model.top_k(queries, K))
    assert not [path for path in (folder / "stages").rglob("*") if path.suffix in (".pkl", ".pt", ".ckpt")]


def test_an_update_knows_a_new_item_and_leaves_the_earlier_model_alone(fitted, fold, queries):
    model, _, folder = fitted
    before = model.top_k(queries, K)
    old = fold.visible
    added = old.take(slice(-20, None))
    added = replace(added, keys=old.keys[-1] + np.arange(1, 21), items=np.where(added.ages, added.items, N_ITEMS))
    events = Events.join([old, replace(added, schema=old.schema.model_copy(update={"n_items": N_ITEMS + 1}))])
    updated = context_for(fold, folder).update("update", model, events, np.arange(len(events)) >= len(old))
    loaded = Store(folder / "stages").load(updated.key)
    only_new = np.arange(N_ITEMS + 1) == N_ITEMS
    assert (loaded.top_k(Queries(events.take(slice(5))), 1, only_new).items == N_ITEMS).all()
    np.testing.assert_array_equal(model.top_k(queries, K), before)


def test_one_seed_gives_one_model(fitted, fold, queries, tmp_path):
    model, config, _ = fitted
    again = context_for(fold, tmp_path).fit("model", config, fold.visible)
    np.testing.assert_array_equal(again.top_k(queries, K), model.top_k(queries, K))


@pytest.fixture(scope="module")
def baited():
    """A log with repeats, content and a side column, whose last events only a leak could tell.

    Half are drawn at random, and the side column spells them out. The others are items with no other event, which
    the item table likens to the item before.
    """
    frame, random = clicks(longest=7), np.random.default_rng(0)
    last = np.flatnonzero(~frame["session_id"].duplicated(keep="last"))
    frame.loc[last[::2], "item_id"] = [f"i{item}" for item in random.integers(60, size=len(last[::2]))]
    frame.loc[last[1::2], "item_id"] = ("new " + frame["item_id"].shift())[last[1::2]]
    ids = pd.Series(frame["item_id"].unique())
    table = pd.DataFrame({"item_id": ids, "family": ids.str.removeprefix("new ")})
    return read_log(frame.assign(label=frame["item_id"]), columns={"label": Column(kind="categorical")}, items=table)


def leaks(model, fold):
    """Whether the model finds new items at all, and whether it finds the random ones more often than by chance."""
    targets = fold.held_out.targets
    hits = np.isfinite(ranks_of(model.top_k(fold.held_out.queries, K).items, targets).values)
    is_new = fold.visible.counts[targets.values] == 0
    return hits[is_new].any(), hits[~is_new].mean() > 0.28  # chance is 0.17, give or take 0.03


@pytest.mark.parametrize("name", built_in())
def test_no_model_finds_targets_that_only_a_leak_could_tell(name, baited, tmp_path):
    config, fold = shrunk(load_spec(name).config), split_last(baited.events)
    if isinstance(config, NetworkConfig):
        config = with_overrides(config, {"features.label.kind": "categorical"})
    assert leaks(context_in(tmp_path, repeats=True).fit("model", config, fold.visible), fold) == (False, False)


def test_random_baskets_are_found_by_chance_alone(tmp_path):
    """Each holds five neighbouring items, so that any one of its events would give the others away."""
    firsts = np.random.default_rng(0).integers(N_ITEMS, size=(300, 4))
    rows = [(user, (firsts[user, day] + line) % N_ITEMS, day) for user, day, line in np.ndindex(300, 4, 5)]
    fold = split_last(read_log(pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])).events)
    auto = context_in(tmp_path, repeats=True).fit("model", shrunk(load_spec("auto").config), fold.visible)
    for model in (auto, *auto.parts.values()):
        recall = Metric("recall", K).of(model.top_k(fold.held_out.queries, K).items, fold.held_out.targets)
        assert recall < 0.23  # chance is 0.17, give or take 0.02


def test_the_leaks_are_found_where_there_are_some(baited, tmp_path):
    fold, context = split_last(baited.events), context_in(tmp_path, repeats=True)
    assert leaks(context.fit("seen", load_spec("last_stop").config, baited.events), fold)[1]
    whole_table = replace(fold.held_out, queries=replace(fold.held_out.queries, existing=None))
    assert leaks(context.fit("content", ContentConfig(), fold.visible), replace(fold, held_out=whole_table))[0]


def test_bare_unknown_and_empty_histories_are_answered(fitted):
    model = fitted[0]
    items, scores = model.top_k(Queries(Events.from_lists([[3, 4], [3, NO_ITEM, 4], [], [NO_ITEM]], N_ITEMS)), K)
    assert not model.needs()
    np.testing.assert_allclose(scores[0], scores[1], rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(items[2], items[3])
    assert (items[2] == model.catalogue.by_popularity[:K]).all() != isinstance(model.config, RecentConfig)


def test_only_allowed_items_are_recommended(fitted, queries):
    items = fitted[0].top_k(queries, K, np.arange(N_ITEMS) % 2 == 0).items
    assert (items % 2 == 0).all()


def test_probabilities_add_up_to_one_at_most(fitted, queries):
    if not fitted[0].probabilistic:
        pytest.skip("its scores are not probabilities")
    scores = fitted[0].score(queries, np.tile(np.arange(N_ITEMS), (len(queries), 1)))
    assert scores.min() >= 0 and 0 < scores.sum(axis=1).max() <= 1.001


def test_the_settled_config_leaves_nothing_to_choose(fitted):
    assert not fitted[0].refit_config().needs_validation


@pytest.mark.parametrize("name", built_in())
def test_the_spec_survives_being_written_out_and_has_a_valid_search_space(name, tmp_path):
    config = load_spec(name).config
    (tmp_path / "spec.yaml").write_text(dump_spec(config, {}))
    assert load_spec(tmp_path / "spec.yaml").config == config
    for key, distribution in space_of(config).items():
        assert len({with_overrides(config, {key: value}).fingerprint() for value in extremes(distribution)}) > 1
