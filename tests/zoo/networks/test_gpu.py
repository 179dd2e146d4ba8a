"""What only a real GPU can show, against the plain way. These are skipped without one."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer

from datamodules.reading import read_log
from datamodules.sequences import SequenceDataModule
from datamodules.validation.splits import split_last
from nextstop.specs import load_spec
from tests.support import PURCHASES, baskets, context_in
from zoo.devices import using_accelerator
from zoo.networks.model import build_network
from zoo.store import Store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

GPU = torch.device("cuda")
NETWORKS = ["sasrec", "xlnet_smf", "mlp_smf", "gru_ms_smf"]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module", params=["trips", "baskets"])
def events(request):
    return (read_log(None) if request.param == "trips" else read_log(baskets(600, 3000), PURCHASES)).events


def parts_of(events, name, loss):
    config = load_spec(name, [f"loss={loss}", "negatives=60"]).config
    data = SequenceDataModule(events, config, repeats=loss == "exact")
    torch.manual_seed(0)
    return data, build_network(config, data.shape).to(GPU)


@pytest.mark.parametrize("loss", ["exact", "sampled"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_step_never_waits_for_the_gpu(events, name, loss):
    class Strict(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if trainer.global_step else "default")

        def on_train_epoch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    data, network = parts_of(events, name, loss)
    trainer = Trainer(devices=1, precision="bf16-mixed", max_steps=60, callbacks=[Strict()], **QUIET)
    try:
        trainer.fit(network, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 60


@pytest.mark.parametrize("name", [*NETWORKS, "node2vec"])
def test_it_ranks_as_on_a_cpu(events, name, tmp_path):
    fold = split_last(events)
    model = context_in(tmp_path).fit(name, load_spec(name).config.with_epochs(3), fold.visible)
    on_gpu = model.top_k(fold.held_out.queries, 10)
    with using_accelerator("cpu"):
        on_cpu = Store(tmp_path / "stages").load(model.key).top_k(fold.held_out.queries, 10)
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, rtol=1e-3)
    assert (on_gpu.items == on_cpu.items).mean() > 0.99
