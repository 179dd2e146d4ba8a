"""The Lightning Trainer that a context hands out: devices, precision, progress, the deadline and checkpoints."""

import logging
import math
import signal
import time
import warnings
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import SIGTERMException

from datamodules.errors import Diverged, OutOfTime
from datamodules.kernels import thread_count

if TYPE_CHECKING:
    from nextstop.context import FitContext

SECONDS_BETWEEN_UPDATES = 0.2
TRIAL_SHARE = 0.25
"""After so much of its time, a network whose first epoch will end too late gives up, and leaves the rest to others."""


def has_native_bf16() -> bool:
    """Emulated bf16 is slower than fp32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def make_trainer(context: "FitContext", callbacks: list[Callback] | None = None, **options: Any) -> Trainer:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")  # advice on loaders and logging that does not apply
    torch.set_num_threads(thread_count())
    placement: dict[str, Any] = {"devices": 1, "plugins": [LightningEnvironment()]}
    if place := context.job.team.place:
        strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment(), broadcast_buffers=False)
        placement = {"devices": place.local_size, "num_nodes": place.size // place.local_size, "strategy": strategy}
    defaults: dict[str, Any] = {
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "precision": "bf16-mixed" if has_native_bf16() else "32-true",
        "callbacks": [*(callbacks or []), _Progress(context), _LastEpoch(context)],
        "default_root_dir": context.scratch,
        "use_distributed_sampler": False,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**(defaults | placement | options))


class _Progress(Callback):
    def __init__(self, context: "FitContext") -> None:
        self.context = context
        self.losses: list[torch.Tensor] = []
        self.updated = 0.0
        self.first_step = math.inf
        """When it ended. It also pays for compiling, so the pace is measured from there."""
        self.on_interrupt = signal.getsignal(signal.SIGINT)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Dropout is seeded epoch by epoch, so a resumed fit draws what an unbroken one would.
        torch.manual_seed(hash((self.context.seed, trainer.current_epoch, trainer.global_rank)) % 2**32)
        self.losses = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, output: Any, _: Any, index: int) -> None:
        if output and "loss" in output:
            self.losses.append(output["loss"])
        now = time.time()
        if now - self.updated > SECONDS_BETWEEN_UPDATES:
            self.updated = now
            self.context.progress(index + 1, int(trainer.num_training_batches))
        self.first_step = min(self.first_step, now)
        if math.isfinite(self.context.deadline):
            self._keep_deadline(trainer, index + 1, now)

    def _keep_deadline(self, trainer: Trainer, steps: int, now: float) -> None:
        """`steps` are those of this epoch so far. The first device's clock decides for all."""
        steps_left = trainer.num_training_batches - steps
        if trainer.current_epoch == 0 and steps_left:
            if not self.context.refit and trainer.strategy.broadcast(self._will_be_late(steps, steps_left, now)):
                raise OutOfTime
        elif trainer.strategy.broadcast(now > self.context.deadline):
            trainer.should_stop = True
            self.context.outcome["completed"] = trainer.global_step / trainer.estimated_stepping_batches

    def _will_be_late(self, steps: int, steps_left: float, now: float) -> bool:
        spent, deadline = now - self.first_step, self.context.deadline
        if spent < TRIAL_SHARE * (deadline - self.first_step):
            return False
        return now + steps_left * spent / max(steps - 1, 1) > deadline

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        values = {name: float(value) for name, value in trainer.callback_metrics.items()}
        if self.losses:
            loss = float(trainer.strategy.reduce(torch.stack(self.losses).float().mean()))
            if not math.isfinite(loss):
                raise Diverged(f"The loss became {loss} in epoch {trainer.current_epoch + 1}. Lower the learning rate.")
            self.context.report(trainer.current_epoch + 1, {"loss": loss, **values})

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        """Lightning would end the process itself: with status 0 after SIGTERM, and even in a notebook after Ctrl-C."""
        if isinstance(exception, SIGTERMException):
            raise SystemExit(128 + signal.SIGTERM)
        if isinstance(exception, KeyboardInterrupt):
            signal.signal(signal.SIGINT, self.on_interrupt)
            raise exception


class _LastEpoch(Checkpoint):
    def __init__(self, context: "FitContext") -> None:
        self.folder = context.scratch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.should_stop and trainer.current_epoch + 1 != trainer.max_epochs:
            trainer.save_checkpoint(self.folder / "draft.ckpt")
            if trainer.is_global_zero:
                (self.folder / "draft.ckpt").replace(self.folder / "last.ckpt")
