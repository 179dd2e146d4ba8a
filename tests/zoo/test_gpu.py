"""What differs on a GPU, against the plain way. These are skipped without one."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities import move_data_to_device

from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.splits import split_last
from nextstop.specs import load_spec
from tests.support import context_in
from zoo.networks.model import build_network
from zoo.networks.optimiser import RowAdamW
from zoo.networks.replay import Replayer
from zoo.networks.scoring import Scorer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NETWORKS = ["sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf"]
TRIPS = read_log(None).events


def parts_of(name, loss):
    config = load_spec(name, [f"loss={loss}", "negatives=60"]).config
    data = SequenceDataModule(TRIPS, config)
    torch.manual_seed(0)
    return data, build_network(config, data.shape).cuda()


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_replayed_step_has_the_loss_and_gradients_of_a_plain_one(name, loss):
    data, network = parts_of(name, loss)
    replayer = Replayer(network)
    weights = list(replayer.weights.values())
    for index in range(60):
        step, outcomes = move_data_to_device(data.step(index, 0), "cuda"), []
        for compute in (network.loss, replayer):
            torch.manual_seed(index)
            value = compute(step) * step.weight
            outcomes.append([value, *torch.autograd.grad(value, weights)])
        torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-3)
        with torch.no_grad():
            torch._foreach_add_(weights, outcomes[0][1:], alpha=-0.01)
    assert any(replayer.graphs.values())


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_never_waits_for_the_device(name, loss):
    class Strict(Callback):
        def on_train_batch_start(self, trainer, module, step, _):
            torch.cuda.set_sync_debug_mode("error" if module._replayer.graphs.get(Replayer.shapes(step)) else "default")
            strict.append(torch.cuda.get_sync_debug_mode())

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    strict, (data, network) = [], parts_of(name, loss)
    try:
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        Trainer(devices=1, precision="bf16-mixed", max_steps=80, callbacks=[Strict()], **options).fit(network, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any(strict)


def test_untouched_rows_rest_as_on_a_cpu():
    start, grads = torch.randn(50, 8), torch.randn(5, 50, 8) * (torch.rand(5, 50, 1) < 0.3)
    tables = [torch.nn.Parameter(start.to(device, copy=True)) for device in ("cpu", "cuda")]
    for table in tables:
        optimiser = RowAdamW([{"params": [table], "by_row": True}], 0.1, 0.3)
        for grad in grads:
            table.grad = grad.to(table.device)
            optimiser.step()
    torch.testing.assert_close(tables[0], tables[1].cpu())


@pytest.mark.parametrize("name", NETWORKS)
def test_it_ranks_as_on_a_cpu(name, tmp_path):
    fold = split_last(TRIPS)
    model = context_in(tmp_path).fit(name, load_spec(name, ["train.epochs=3"]).config, fold.visible)
    on_gpu = model.top_k(fold.held_out.queries, 10)
    model._finished = Scorer(model.network.cpu(), model.encoder)
    on_cpu = model.top_k(fold.held_out.queries, 10)
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, rtol=1e-3)
    assert (on_gpu.items == on_cpu.items).mean() > 0.999
