"""The networks on the stand-in for a GPU. test_stand_in.py runs these tests, in a process of their own."""

import copy

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer

from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.validation.splits import split_last
from nextstop.engine import trainer
from nextstop.specs import load_spec
from tests.stand_in import device
from tests.stand_in.device import DEVICE
from tests.support import PURCHASES, baskets, context_in
from zoo.networks import model as network_model
from zoo.networks.training.optimiser import RowAdamW
from zoo.networks.uploads import upload
from zoo.store import Store

MAX_KERNELS = {"sasrec": 430, "xlnet_smf": 510, "mlp_smf": 480, "gru_ms_smf": 560}
"""In one step."""


@pytest.fixture(scope="module", autouse=True)
def stand_in():
    with device.installed() as running:
        yield running


@pytest.fixture(scope="module", params=["trips", "baskets"])
def fold(request):
    return split_last((read_log(None) if request.param == "trips" else read_log(baskets(300, 3000), PURCHASES)).events)


def config_of(name, loss):
    return load_spec(name, [f"loss={loss}", "negatives=60", "train.averaging=0"]).config.with_epochs(1)


def test_the_stand_in_notices_what_cuda_would(stand_in):
    values = torch.ones(3).to(DEVICE, non_blocking=True)
    with pytest.raises(RuntimeError, match="both"):
        values + torch.ones(3)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert (values[None] @ values[:, None]).dtype == torch.bfloat16
        assert values.bfloat16().softmax(0).dtype == torch.float32
    for wait in (values.sum().item, values.nonzero, values.cpu, values.unique, lambda: values[values > 0]):
        stand_in.ledger = device.Ledger()
        wait()
        assert stand_in.ledger.waits.total() == 1


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", MAX_KERNELS)
def test_a_step_is_one_upload_without_a_wait_and_the_model_answers_as_on_a_cpu(stand_in, fold, name, loss, tmp_path):
    ledgers = []

    class Bookkeeper(Callback):
        def on_train_batch_end(self, *_):
            ledgers.append(stand_in.ledger)
            stand_in.ledger = device.Ledger()

    def on_stand_in(precision, accelerator, devices, plugins, callbacks, **options):
        return Trainer(**device.trainer_options(), **options, callbacks=[*callbacks, Bookkeeper()], max_steps=3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "Trainer", on_stand_in)
        patch.setattr(network_model, "chosen_device", lambda: DEVICE)
        model = context_in(tmp_path, repeats=loss == "exact").fit(name, config_of(name, loss), fold.visible)
    assert not ledgers[-1].waits
    assert ledgers[-1].uploads.total() == 1
    assert ledgers[-1].kernels.total() <= MAX_KERNELS[name]

    queries = fold.held_out.queries.take(slice(100))
    ranking = model.top_k(queries, 10)
    on_cpu = Store(tmp_path / "stages").load(model.key)
    assert model.network.device == DEVICE != on_cpu.network.device
    np.testing.assert_allclose(ranking.scores, on_cpu.top_k(queries, 10).scores, rtol=1e-4)
    np.testing.assert_allclose(model.score(queries, ranking.items), on_cpu.score(queries, ranking.items), rtol=1e-4)


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", ["sasrec", "gru_ms_smf"])
def test_the_loss_and_gradients_are_those_of_a_cpu(fold, name, loss):
    data = SequenceDataModule(fold.visible, config_of(name, loss), repeats=loss == "exact")
    on_cpu = network_model.build_network(data.options, data.shape).eval()
    outcomes = []
    for network in (on_cpu, copy.deepcopy(on_cpu).to(DEVICE)):
        value = network.training_step(upload(data.step(0, 0), network.device))
        outcomes.append([tensor.cpu() for tensor in (value, *torch.autograd.grad(value, list(network.parameters())))])
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("n_lookups", [20, 200])
@pytest.mark.parametrize("sparse", [True, False])
def test_rows_are_updated_as_on_a_cpu(n_lookups, sparse):
    torch.manual_seed(0)
    start = torch.randn(50, 8)
    tokens = torch.randint(50, (5, n_lookups))
    factors = torch.randn(5, n_lookups, 8) * (torch.rand(5, n_lookups, 1) < 0.3)
    tables = [torch.nn.Parameter(start.to(place, copy=True)) for place in ("cpu", DEVICE)]
    for table in tables:
        optimiser = RowAdamW([{"params": [table], "by_row": True}], 0.1, 0.3)
        for step in range(5):
            optimiser.zero_grad()
            vectors = torch.nn.functional.embedding(tokens[step].to(table.device), table, sparse=sparse)
            vectors.backward(factors[step].to(table.device))
            optimiser.step()
    assert not torch.equal(tables[0], start)
    torch.testing.assert_close(tables[0], tables[1].cpu())
