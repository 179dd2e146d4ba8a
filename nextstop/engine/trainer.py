"""Training with Lightning: devices, precision, progress, the deadline and checkpoints."""

import logging
import math
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningDataModule, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from datamodules.errors import Diverged, OutOfTime
from datamodules.utils.files import drafting
from datamodules.utils.threads import thread_count
from nextstop.output.progress import Listener
from nextstop.parallel.launch import ProcessRank
from zoo.budget import Budget, Shares
from zoo.devices import chosen_device, has_native_bf16

SECONDS_BETWEEN_UPDATES = 0.2
CHECKPOINT = "last.ckpt"


class TrainingRun(NamedTuple):
    """What `train` needs to know about the stage that it trains."""

    stage: str
    seed: int
    budget: Budget
    must_finish_an_epoch: bool
    scratch: Path
    """The folder for its checkpoint."""
    rank: ProcessRank | None
    """Set inside a DDP worker."""
    listener: Listener


def train(
    module: LightningModule,
    data: LightningDataModule,
    run: TrainingRun,
    callbacks: Sequence[Callback] = (),
    least_steps: float = math.inf,
    **options: Any,
) -> float:
    """Trains, or goes on from the run's checkpoint. Returns the share of the planned steps that there was time for.

    The least training that is of use is one epoch, or `least_steps` if that is less.
    """
    torch.set_num_threads(thread_count())
    device = chosen_device()
    deadline = _Deadline(run.budget, run.must_finish_an_epoch, least_steps)
    checkpoint = run.scratch / CHECKPOINT
    defaults: dict[str, Any] = {
        "precision": "bf16-mixed" if has_native_bf16(device) else "32-true",
        "callbacks": [*callbacks, _Progress(run), deadline, _KeepSignals(), _LastEpoch(checkpoint)],
        "default_root_dir": run.scratch,
        "use_distributed_sampler": False,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    with _quiet_lightning():
        trainer = Trainer(**(defaults | _placement(device, run.rank) | options))
        trainer.fit(module, data, ckpt_path=checkpoint if checkpoint.exists() else None, weights_only=True)
    return deadline.completed


def _placement(device: torch.device, rank: ProcessRank | None) -> dict[str, Any]:
    """The Trainer's options for a single device, or for one worker of DDP."""
    if rank is None:
        devices = 1 if device.index is None else [device.index]
        return {"accelerator": device.type, "devices": devices, "plugins": [LightningEnvironment()]}
    return {
        "accelerator": device.type,
        "devices": rank.local_size,
        "num_nodes": rank.size // rank.local_size,
        "strategy": DDPStrategy(cluster_environment=TorchElasticEnvironment(), broadcast_buffers=False),
    }


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silences Lightning's advice on loaders and logging, only within the block."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="pytorch_lightning")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class _Progress(Callback):
    """Seeds each epoch, and tells the listener of its steps and its loss."""

    def __init__(self, run: TrainingRun) -> None:
        self.run = run
        self.losses: list[torch.Tensor] = []
        self.last_update = 0.0

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Dropout is seeded epoch by epoch, so a resumed fit draws what an unbroken one would.
        epoch_seed = hash((self.run.seed, trainer.current_epoch, trainer.global_rank)) % 2**32
        torch.manual_seed(epoch_seed)
        self.losses = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, output: Any, _: Any, index: int) -> None:
        if output and "loss" in output:
            self.losses.append(output["loss"])
        if time.time() - self.last_update > SECONDS_BETWEEN_UPDATES:
            self.last_update = time.time()
            self.run.listener.progress(self.run.stage, index + 1, int(trainer.num_training_batches))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not self.losses:
            return
        epoch = trainer.current_epoch + 1
        values = {name: float(value) for name, value in trainer.callback_metrics.items()}
        device_loss = torch.stack(self.losses).float().mean()
        loss = float(trainer.strategy.reduce(device_loss))
        if not math.isfinite(loss):
            raise Diverged(f"The loss became {loss} in epoch {epoch}. Lower the learning rate.")
        self.run.listener.report(self.run.stage, epoch, {"loss": loss, **values})


class _Deadline(Callback):
    """Stops training when its time is up, or gives up in the first epoch. The first device's clock decides for all."""

    def __init__(self, budget: Budget, must_finish_an_epoch: bool, least_steps: float) -> None:
        self.budget = budget
        self.must_finish_an_epoch = must_finish_an_epoch
        self.least_steps = least_steps
        self.completed = 1.0
        self.first_step_ended = math.inf
        """The first step also pays for compiling, so the pace is measured from its end."""

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, output: Any, _: Any, index: int) -> None:
        if not self.budget.is_limited:
            return
        self.first_step_ended = min(self.first_step_ended, time.time())
        steps_left = min(trainer.num_training_batches, self.least_steps) - index - 1
        if trainer.current_epoch == 0 and steps_left > 0:
            if not self.must_finish_an_epoch and trainer.strategy.broadcast(self._will_be_late(index, steps_left)):
                raise OutOfTime
        elif trainer.strategy.broadcast(self.budget.is_spent):
            trainer.should_stop = True
            self.completed = trainer.global_step / trainer.estimated_stepping_batches

    def _will_be_late(self, timed_steps: int, steps_left: float) -> bool:
        """Whether the steps left will overrun the budget at the pace so far. False while it is too early to tell."""
        spent = time.time() - self.first_step_ended
        if spent < Shares.FIRST_EPOCH_TRIAL * (spent + self.budget.seconds):
            return False
        seconds_per_step = spent / max(timed_steps, 1)
        return steps_left * seconds_per_step > self.budget.seconds


class _KeepSignals(Callback):
    """Lets SIGTERM and Ctrl-C end training as they end any other code.

    Lightning would exit the process itself: with status 0 after SIGTERM, and even in a notebook after Ctrl-C.
    """

    def __init__(self) -> None:
        self.on_interrupt = signal.getsignal(signal.SIGINT)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            raise SystemExit(128 + signal.SIGTERM)
        if isinstance(exception, KeyboardInterrupt):
            signal.signal(signal.SIGINT, self.on_interrupt)
            raise exception


class _LastEpoch(Checkpoint):
    """Keeps one checkpoint, of the last whole epoch."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs:
            return
        if trainer.is_global_zero:
            with drafting(self.path) as draft:
                trainer.save_checkpoint(draft)
        else:  # every device takes part, though only the first writes
            trainer.save_checkpoint(self.path)
