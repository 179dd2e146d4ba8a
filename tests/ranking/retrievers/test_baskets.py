"""The counting models on steps, weights and targets, against plain loops."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from datamodules.events import Events, Queries
from datamodules.options import TYPE, WEIGHT
from datamodules.reading import read_log
from datamodules.steps import MAX_EVENTS_IN_REACH
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from ranking.retrievers.config import BuyAgainConfig, Fading, ItemCFConfig, SimilarUsersConfig, TransitionsConfig
from tests.support import PURCHASES, baskets, context_in

N_ITEMS = 20
LINES = baskets(25, N_ITEMS).assign(quantity=lambda frame: frame["quantity"] - 1)  # some weigh nothing
EVENTS = read_log(pd.concat([LINES, LINES[::9].assign(event="view", quantity=6)]), PURCHASES).events
IN_ROWS = replace(
    EVENTS, schema=EVENTS.schema.model_copy(update={"goal": EVENTS.goal.model_copy(update={"steps": False})})
)


def sequences_of(events):
    """Each sequence's events, with all that the formulas read."""
    frame = pd.DataFrame({"owner": events.owners, "item": events.items, "time": events.times, "weight": events.weights})
    frame["is_target"], frame["row"] = events.is_target, frame.index
    frame["step"] = frame.groupby("owner")["time" if events.goal.steps else "row"].rank("dense").astype(int)
    frame["age"] = frame.groupby("owner")["step"].transform("max") - frame["step"]
    frame["size"] = frame.groupby(["owner", "step"])["item"].transform("size")
    frame["strength"] = frame["weight"] * np.where(frame["is_target"], 1, 0.5)
    return [list(own.itertuples()) for _, own in frame.groupby("owner")]


def scores_of(config, events, folder, queries=None):
    queries = queries or Queries(events)
    model = context_in(folder, repeats=True).fit("model", config, events)
    return model.score(queries, np.tile(np.arange(events.n_items), (len(queries), 1)))


@pytest.mark.parametrize("backward", [0, 0.25])
@pytest.mark.parametrize("events", [EVENTS, IN_ROWS], ids=["steps", "rows"])
def test_transitions_equal_their_formula(events, backward, tmp_path):
    counts, sequences = np.zeros((N_ITEMS, N_ITEMS)), sequences_of(events)
    for sequence in sequences:
        for a, b in permutations(sequence, 2):
            gap = b.step - a.step
            if abs(gap) <= 2:
                direction = 1 if gap > 0 else backward if gap else backward**0.5
                counts[a.item, b.item] += direction * max(abs(gap), 1) ** -0.7 * b.strength / b.size**0.5
    counts /= np.sqrt(events.counts)[:, None]
    plain = [sum(counts[a.item] * a.weight / (a.age + 1) ** 1.5 for a in own if a.age < 3) for own in sequences]
    config = TransitionsConfig(window=2, gap_power=0.7, backward=backward, history=3, recency_power=1.5)
    np.testing.assert_allclose(scores_of(config, events, tmp_path), plain, rtol=1e-5)


@pytest.mark.parametrize("events", [EVENTS, IN_ROWS], ids=["steps", "rows"])
def test_item_cf_equals_its_formula(events, tmp_path):
    similarity, sequences = np.zeros((N_ITEMS, N_ITEMS)), sequences_of(events)
    for sequence in sequences:
        for a, b in permutations(sequence, 2):
            gap = b.step - a.step
            if abs(gap) <= 2 and a.item != b.item:
                weight = (1 if gap > 0 else 0.8 if gap else 0.8**0.5) * 0.9 ** max(abs(gap) - 1, 0)
                weight *= max(0.5, 1 / (1 + abs(a.time - b.time) / 1e15))
                similarity[a.item, b.item] += weight * b.strength / b.size**0.5 / np.log1p(len(sequence))
    holders = np.bincount([item for own in sequences for item in {a.item for a in own}])
    similarity *= np.outer(events.counts, events.counts) ** -0.2 / np.log1p(holders)[:, None]
    plain = [sum(similarity[a.item] * a.weight * 0.9**a.age for a in own if a.age < 3) for own in sequences]
    config = ItemCFConfig(window=2, history=3, time_scale=1e6, recency=Fading(time_floor=1))
    np.testing.assert_allclose(scores_of(config, events, tmp_path), plain, rtol=1e-5)


@pytest.mark.parametrize("config", [TransitionsConfig(neighbours=2000), ItemCFConfig(neighbours=2000)])
def test_an_event_of_a_huge_step_pairs_with_those_in_reach(config, tmp_path):
    size = 3 * MAX_EVENTS_IN_REACH
    frame = pd.DataFrame({"user_id": "u", "item_id": range(size + 1), "timestamp": [1] * size + [2]})
    events = read_log(frame).events
    query = Queries(Events.from_lists([events.items[[size // 2]]], events.n_items))
    assert np.count_nonzero(scores_of(config, events, tmp_path, query)) == 2 * MAX_EVENTS_IN_REACH


def test_buy_again_equals_its_formula(tmp_path):
    by_item, by_kind, sequences = np.zeros((2, N_ITEMS)), np.zeros((2, 2)), sequences_of(EVENTS)
    for sequence in sequences:
        for event in sequence:
            earlier = [a for a in sequence if a.item == event.item and a.step < event.step]
            by_item[:, event.item] += [bool(earlier) and event.is_target, 0 if earlier else event.age]
            by_kind[1, int(event.is_target)] += 1
            if earlier and event.is_target:
                by_kind[0, int(earlier[-1].is_target)] += 1
    item_rates, kind_rates = ((hits + 3) / (tries * hits.sum() / tries.sum() + 3) for hits, tries in (by_item, by_kind))
    plain = np.zeros((len(sequences), N_ITEMS))
    for a in (event for sequence in sequences for event in sequence):
        rates = item_rates[a.item] * kind_rates[int(a.is_target)]
        plain[a.owner, a.item] += a.weight**0.5 * 0.8**a.age * rates**0.7 * (1 if a.is_target else 0.3)
    config = BuyAgainConfig(decay=0.8, rate_power=0.7, weight_power=0.5, evidence=0.3)
    np.testing.assert_allclose(scores_of(config, EVENTS, tmp_path), plain, rtol=1e-5)


def test_most_bought_counts_targets_without_their_weights(tmp_path):
    targets = EVENTS.where(EVENTS.is_target)
    counts = [targets.take([owner]).counts for owner in range(targets.n_sequences)]
    np.testing.assert_allclose(scores_of(load_spec("most_bought").config, EVENTS, tmp_path), counts, atol=1e-6)


def test_buy_again_does_not_let_bulk_orders_drown_habits(tmp_path):
    events = Events.from_lists([[user + 30, user, user, user] for user in range(30)], 60)
    events = replace(events, columns={WEIGHT: np.where(events.items >= 30, 500, 1).astype(np.float32)})
    model = context_in(tmp_path, repeats=True).fit("model", BuyAgainConfig(decay=1), events)
    assert model.top_k(Queries(events), 1).items[:, 0].tolist() == list(range(30))


def test_buy_again_counts_unknown_types_and_bare_items_as_average(tmp_path):
    history = EVENTS.without_columns([WEIGHT])
    unknown = Queries(replace(history, columns={TYPE: np.full(len(history), 12345)}))
    counts = [history.take([owner]).counts for owner in range(history.n_sequences)]
    ratios = [
        scores_of(BuyAgainConfig(decay=1), EVENTS, tmp_path, queries).sum(axis=0) / np.sum(counts, axis=0)
        for queries in (unknown, unknown.bare())
    ]
    np.testing.assert_allclose(*ratios, rtol=1e-5)


def test_buy_again_forgets_quickly_where_tastes_change(tmp_path):
    events = Events.from_lists([[user] * 9 + [user + 1] * 2 for user in range(30)], 31)
    model = context_in(tmp_path, repeats=True).fit("model", BuyAgainConfig(), events)
    held_out = split_last(events).held_out
    assert model.state.decay == 0.5
    np.testing.assert_array_equal(model.top_k(held_out.queries, 1).items[:, 0], held_out.targets.values)


def test_buy_again_fits_where_no_sequence_has_a_second_step(tmp_path):
    scores = scores_of(BuyAgainConfig(), Events.from_lists([[0], [1], []], 2), tmp_path)
    assert scores.tolist() == [[1, 0], [0, 1], [0, 0]]


def test_similar_users_equal_their_formula(tmp_path):
    profiles, offers = np.zeros((2, EVENTS.n_sequences, N_ITEMS))
    for sequence in sequences_of(EVENTS):
        for a in sequence:
            profiles[a.owner, a.item] += 0.9**a.age
            fading = 0.5 ** ((EVENTS.times > a.time).mean() / 0.3)
            offers[a.owner, a.item] += a.strength * fading / (len(sequence) + 5) ** 0.5
    profiles = np.log1p(2 * profiles) / np.log(EVENTS.counts + 5)
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
    cosines = profiles @ profiles.T * (1 - np.eye(len(profiles)))
    says = cosines**2 * (cosines >= np.sort(cosines)[:, [-4]])
    plain = says / says.sum(axis=1, keepdims=True) @ offers
    np.testing.assert_allclose(scores_of(SimilarUsersConfig(neighbours=4), EVENTS, tmp_path), plain, rtol=1e-4)


def test_a_sequence_is_not_its_own_similar_user_by_its_id_or_by_its_items(tmp_path):
    events = replace(Events.from_lists([[0, 1, 2], [3, 4]], 5), keys=np.array([100, 200]))
    history = replace(Events.from_lists([[0], [0, 1, 2], [0]], 5), keys=np.array([100, 7, 8]))
    assert scores_of(SimilarUsersConfig(), events, tmp_path, Queries(history)).any(axis=1).tolist() == [0, 0, 1]
