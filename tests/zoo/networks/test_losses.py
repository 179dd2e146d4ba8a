import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import cross_entropy

from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule, inclusion_probabilities
from nextstop.specs import load_spec
from tests.support import PURCHASES, baskets, clicks
from zoo.networks.cpu_layers import Dropout, attend, linear, packed
from zoo.networks.gru import Gru
from zoo.networks.model import build_network
from zoo.networks.training import losses
from zoo.networks.training.optimiser import RowAdamW

EVENTS = read_log(clicks()).events
# Some lines come twice, and some weigh nothing.
LINES = baskets().assign(quantity=lambda frame: frame["quantity"] - 1)
BASKETS = read_log(pd.concat([LINES, LINES[::5].assign(quantity=7)]), PURCHASES).events


def head_and_step(name, *overrides, repeats=True):
    config = load_spec(name, ["batch_size=600", *overrides]).config
    data = SequenceDataModule(EVENTS, config, repeats=repeats)
    torch.manual_seed(0)
    head = build_network(config, data.shape).head
    for weight in head.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return head, data.step(0, 0)


def network_and_step_of_baskets(name, *overrides, repeats=True):
    config = load_spec(name, ["batch_size=300", *overrides]).config
    data = SequenceDataModule(BASKETS, config, repeats=repeats)
    torch.manual_seed(0)
    network = build_network(config, data.shape)
    for weight in network.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return network, data.step(0, 0)


def earlier_steps(batch, row):
    """The tokens and the shares of each step that a prediction looks back on, newest first."""
    slot, members = batch.slots[row], batch.members
    slots = range(slot, slot - batch.positions.flatten()[slot] - 1, -1)
    return [(members.tokens[members.slots == own].long(), members.shares[members.slots == own]) for own in slots]


def assert_same_with_gradients(fast, plain, inputs, tolerance):
    torch.testing.assert_close(fast, plain, rtol=tolerance, atol=0)
    for ours, theirs in zip(torch.autograd.grad(fast / 3, inputs), torch.autograd.grad(plain / 3, inputs), strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 3e-2)])
def test_the_exact_loss_in_chunks_equals_the_plain_one(monkeypatch, bf16, tolerance):
    monkeypatch.setattr(losses, "CELLS_ON_CPU", 1)
    head, step = head_and_step("mlp_smf")
    sessions = torch.randn(len(step.targets), 64, requires_grad=True)
    assert len(sessions) > 2 * losses.MIN_ROWS
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        fast = head.loss(sessions, step)[0]
    logits = sessions @ head.table().T + head.biases.weight[:-2, 0]
    plain = cross_entropy(logits, step.targets[:, 0], reduction="sum")
    assert_same_with_gradients(fast, plain, [sessions, *head.parameters()], tolerance)


def test_the_sampled_loss_equals_its_formula():
    head, step = head_and_step("mlp_smf", "loss=sampled", "negatives=20")
    sessions = torch.randn(len(step.targets), 64, requires_grad=True)
    logits = sessions @ head.table().T + head.biases.weight[:-2, 0]
    others = (logits[:, step.negatives] - step.log_probabilities).masked_fill(step.negatives == step.targets, -1e9)
    own = logits.gather(1, step.targets)
    plain = cross_entropy(torch.cat([own, others], dim=1), torch.zeros_like(step.targets[:, 0]), reduction="sum")
    assert_same_with_gradients(head.loss(sessions, step)[0], plain, [sessions, *head.parameters()], 1e-4)


@pytest.mark.parametrize("loss", ["exact", "sampled"])
def test_without_repeats_earlier_items_are_left_out_of_the_softmax(loss):
    head, step = head_and_step("sasrec", f"loss={loss}", "negatives=30", "lookahead=0", repeats=False)
    sessions = torch.randn(len(step.targets), 64, requires_grad=True)
    offsets = torch.full((len(sessions), 60), 0.0 if loss == "exact" else -1e9)
    offsets[:, step.negatives] = -step.log_probabilities
    for row, slot in enumerate(step.batch.slots):
        offsets[row, step.batch.tokens.flatten()[slot - step.batch.positions.flatten()[slot] : slot + 1]] = -1e9
        offsets[row, step.targets[row]] = 0
    plain = cross_entropy(sessions @ head.table().T + offsets, step.targets[:, 0], reduction="sum")
    assert_same_with_gradients(head.loss(sessions, step)[0], plain, [sessions, *head.parameters()], 1e-4)


@pytest.mark.parametrize("loss", ["exact", "sampled"])
def test_lookahead_is_cross_entropy_with_soft_labels(loss):
    head, step = head_and_step("sasrec", f"loss={loss}", "negatives=30", "lookahead=0.44")
    sessions = torch.randn(len(step.targets), 64, requires_grad=True)
    labels, offsets = torch.zeros(len(sessions), 60), torch.full((len(sessions), 60), 0.0 if loss == "exact" else -1e9)
    offsets[:, step.negatives] = -step.log_probabilities
    windows = (step.batch.slots - step.batch.positions.flatten()[step.batch.slots]).tolist()
    for row, window in enumerate(windows):
        for gap, share in enumerate([0.56, 0.24, 0.12, 0.08]):
            labels[row, step.targets[row + gap if windows[row + gap : row + gap + 1] == [window] else row]] += share
    logits = sessions @ head.table().T + offsets * (labels == 0)
    fast, probabilities = head.loss(sessions, step)
    assert_same_with_gradients(
        fast, cross_entropy(logits, labels, reduction="sum"), [sessions, *head.parameters()], 1e-4
    )
    torch.testing.assert_close(probabilities, logits.softmax(1).gather(1, step.targets))


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("lookahead", [0, 0.44])
@pytest.mark.parametrize("loss", ["exact", "sampled"])
def test_the_loss_of_sets_is_weighted_cross_entropy_with_soft_labels(loss, lookahead, repeats, monkeypatch):
    monkeypatch.setattr(losses, "CELLS_ON_CPU", 1)
    overrides = [f"loss={loss}", "negatives=30", f"lookahead={lookahead}", "item_bias=true"]
    network, step = network_and_step_of_baskets("sasrec", *overrides, repeats=repeats)
    head, sessions = network.head, torch.randn(len(step.targets), 64, requires_grad=True)
    assert len(sessions) > losses.MIN_ROWS and step.importances.std() > 0.1
    labels = torch.zeros(len(sessions), 60).scatter_add(1, step.targets, (1 - lookahead) * step.shares)
    offsets = torch.full((len(sessions), 60), 0.0 if loss == "exact" else -1e9)
    offsets[:, step.negatives] = -step.log_probabilities
    windows = (step.batch.slots - step.batch.positions.flatten()[step.batch.slots]).tolist()
    for row, window in enumerate(windows):
        for gap, share in enumerate([6 / 11, 3 / 11, 2 / 11], 1):
            later = row + gap if windows[row + gap : row + gap + 1] == [window] else row
            labels[row, step.targets[later, 0]] += lookahead * share
        for tokens, _ in [] if repeats else earlier_steps(step.batch, row):
            offsets[row, tokens] = -1e9
    logits = sessions @ head.table().T + head.biases.weight[:-2, 0] + offsets * (labels == 0)
    fast, probabilities = head.loss(sessions, step)
    plain = cross_entropy(logits, labels, reduction="none") @ step.importances
    assert_same_with_gradients(fast, plain, [sessions, *head.parameters()], 1e-4)
    torch.testing.assert_close(probabilities, logits.softmax(1).gather(1, step.targets), rtol=1e-4, atol=1e-6)


def test_the_repeat_head_spreads_each_steps_share_over_its_events():
    network, step = network_and_step_of_baskets("sasrec", "repeat_lags=3")
    head, sessions = network.repeat_head, torch.randn(len(step.targets), 64, requires_grad=True)
    main, gates, mixtures = torch.randn(len(sessions), 60).softmax(1), head.gate(sessions).exp(), []
    for row in range(len(sessions)):
        mixture = main[row]
        for gate, (tokens, shares) in zip(gates[row], earlier_steps(step.batch, row), strict=False):
            mixture = mixture.index_add(0, tokens, gate * shares)
        mixtures.append(mixture / mixture.sum())
    mixed = torch.stack(mixtures)
    plain = -(mixed.gather(1, step.targets).log() * step.shares).sum(1) @ step.importances
    fast = head.loss(sessions, step, main.gather(1, step.targets))
    assert_same_with_gradients(fast, plain, [sessions, *head.parameters()], 1e-4)
    torch.testing.assert_close(head.mix(main.clone(), sessions, step.batch), mixed)


def test_a_sets_vector_equals_its_formula():
    network, step = network_and_step_of_baskets("sasrec")
    members = step.batch.members
    pooled = network.sets(members, network.items)
    for slot in members.slots.unique():
        own = members.slots == slot
        factors, shifts = network.sets.by_kind[members.kinds[own]].chunk(2, dim=1)
        vectors = network.items(members.tokens[own]) * (1 + factors) + shifts
        torch.testing.assert_close(pooled[slot], members.shares[own] @ vectors / members.shares[own].norm())


def test_the_multi_stage_head_learns_a_sets_first_target_by_its_rows_importance():
    network, step = network_and_step_of_baskets("gru_ms_smf", "shortlist=10")
    sessions = torch.randn(len(step.targets), 3 * 64)
    by_row = []
    for row in range(len(sessions)):
        alone = step._replace(targets=step.targets[[row], :1], shares=torch.ones(1, 1), importances=None)
        by_row.append(network.head.loss(sessions[[row]], alone)[0])
    torch.testing.assert_close(network.head.loss(sessions, step)[0], torch.stack(by_row) @ step.importances)


def test_the_multi_stage_head_equals_its_formula():
    head, step = head_and_step("gru_ms_smf", "shortlist=10", "hidden=32", "tied=false")
    sessions = torch.randn(len(step.targets), 32 + 2 * 64, requires_grad=True)
    first = (sessions[:, :32] @ head.table().T + head.first.biases.weight[:-2, 0]).softmax(1)
    outside = torch.ones_like(first, dtype=torch.bool).scatter(1, first.topk(10).indices, False)
    items = head.items(slice(first.shape[1]))
    second = [(part @ items.T).masked_fill(outside, -1e9).softmax(1) + 1e-6 for part in sessions[:, 32:].chunk(2, 1)]
    w1, w2 = head.mix.sigmoid()
    mixed = (first.detach() + w1 * second[0].detach() + w2 * second[1].detach()) / (1 + w1 + w2)
    plain = -sum(p.gather(1, step.targets).log().sum() for p in (first, *second, mixed))
    assert_same_with_gradients(head.loss(sessions, step)[0], plain, [sessions, *head.parameters()], 1e-3)
    with torch.no_grad():
        torch.testing.assert_close(head.probabilities(sessions, head.table()), mixed, atol=1e-5, rtol=1e-4)


def test_negatives_come_with_their_stated_chances():
    data = SequenceDataModule(EVENTS, load_spec("sasrec", ["loss=sampled", "negatives=20"]).config)
    estimate = torch.zeros(data.shape.n_trained)
    for epoch in range(400):
        step = data.step(epoch, 0)
        assert len(step.negatives.unique()) == 20
        estimate[step.negatives] += (-step.log_probabilities).exp() / 400
    assert (estimate - 1).abs().max() < 0.3
    assert inclusion_probabilities(np.array([100.0, 1, 1, 2]), 2).tolist() == [1, 0.25, 0.25, 0.5]


@pytest.mark.parametrize("sparse", [True, False])
def test_only_touched_rows_move_and_as_adamw_moves_them(sparse):
    ours, theirs = (torch.nn.Embedding.from_pretrained(torch.ones(5, 3), freeze=False) for _ in range(2))
    ours.sparse = sparse
    by_row = RowAdamW([{"params": [ours.weight], "by_row": True}], 0.1, 0.1)
    plain = torch.optim.AdamW([theirs.weight], 0.1, weight_decay=0.1)
    for table, optimiser in [(ours, by_row), (theirs, plain)] * 3:
        optimiser.zero_grad()
        table(torch.tensor([1, 3, 3])).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(ours.weight[[1, 3]], theirs.weight[[1, 3]])
    assert (ours.weight[[0, 2, 4]] == 1).all()


def test_top_columns_equals_topk():
    scores = torch.rand(7, 3001)
    assert torch.equal(losses.top_columns(scores, 20).sort().values, scores.topk(20).indices.sort().values)


def test_the_unrolled_gru_equals_torchs():
    ours, theirs = Gru(8), torch.nn.GRU(8, 8, batch_first=True)
    weights = [ours.from_input.weight, ours.from_state.weight, ours.from_input.bias, ours.from_state.bias]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
    inputs, steps = torch.randn(10, 8), torch.randint(10, (6, 5))
    torch.testing.assert_close(ours(inputs, steps), theirs(inputs[steps])[1][0])


def test_bf16_attention_equals_the_fused_kernel():
    parts, bias = torch.randn(3, 2, 2, 9, 8), torch.full((9, 9), -1e9).triu(1)
    torch.testing.assert_close(
        attend(*parts.bfloat16(), bias.bfloat16()).float(), attend(*parts, bias), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    values = Dropout(rate)(torch.ones(1001, 333))
    assert (values == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert values.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("rows", [1, 300])
def test_the_quick_product_is_the_plain_one(rows):
    inputs, weight, bias = torch.randn(rows, 64), torch.randn(1001, 64), torch.randn(1001)
    with torch.no_grad():
        for form in (weight, weight.T.contiguous().T, packed(weight, 100)):
            torch.testing.assert_close(linear(inputs, form, bias), inputs @ weight.T + bias, atol=1e-4, rtol=1e-4)
