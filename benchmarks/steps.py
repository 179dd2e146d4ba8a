"""A training step against its matrix products alone, and the loader's share of it.

python benchmarks/steps.py DATA MODEL [MODEL ...]
"""

import resource
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

STARTED = time.perf_counter()

import torch  # noqa: E402
from pytorch_lightning import Callback, Trainer  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from datamodules.events import Events  # noqa: E402
from datamodules.layout import splitter_of  # noqa: E402
from datamodules.reading import read_log  # noqa: E402
from datamodules.sequences import SequenceDataModule  # noqa: E402
from nextstop.parallel.memory import tune_process  # noqa: E402
from nextstop.specs import load_spec  # noqa: E402
from zoo.networks.config import NetworkConfig  # noqa: E402
from zoo.networks.model import build_network  # noqa: E402

WARM_UP, STEPS = 15, 25
aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


class Products(TorchDispatchMode):
    """Records the operands of every matrix product."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[tuple[torch.Tensor, ...]] = []

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function in PRODUCTS:
            self.operands.append(tuple(operand.detach() for operand in arguments[-2:]))
        return function(*arguments, **options or {})

    def replay(self) -> None:
        for left, right in self.operands:
            left @ right


class Clock(Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.ends.append(time.perf_counter())


def seconds_of(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def measure(events: Events, name: str, reading: float) -> None:
    started = time.perf_counter()
    config = load_spec(name).config
    if not isinstance(config, NetworkConfig):
        raise SystemExit(f"{name} is not a single network.")
    data = SequenceDataModule(events, config)
    data.step(0, 0)
    ready = reading + time.perf_counter() - started
    network, clock = build_network(config, data.shape), Clock()
    quiet: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", precision="bf16-mixed", max_steps=WARM_UP + STEPS, callbacks=[clock], **quiet).fit(
        network, data
    )
    step = (clock.ends[-1] - clock.ends[WARM_UP - 1]) / STEPS
    with Products() as products:
        with torch.autocast("cpu", torch.bfloat16):
            loss = network.training_step(data.step(0, 1 % data.n_steps))
        loss.backward()
    floor, loader = seconds_of(products.replay), seconds_of(lambda: data.step(0, 2 % data.n_steps))
    print(
        f"{name}: {data.n_steps:,} steps an epoch of {step * 1e3:.1f} ms; products alone {floor * 1e3:.1f} ms "
        f"({step / floor:.2f}x); loader {loader / step:.1%}; first batch {ready:.1f} s after the start; "
        f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB"
    )


if __name__ == "__main__":
    tune_process()
    log = read_log(sys.argv[1]).events
    visible = splitter_of(log).folds(splitter_of(log).default)[0].visible
    reading = time.perf_counter() - STARTED
    for model in sys.argv[2:]:
        measure(visible, model, reading)
