"""Weight averaging and early stopping. Both keep their state in checkpoints, so a resumed fit ends the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

UPDATES_PER_SHARD = 32
"""Of the running mean. An epoch of all but a large log is one shard."""
SMALLEST_GAIN = 0.004
MIN_STEPS_OF_PATIENCE = 150


def _state(module: LightningModule) -> list[Tensor]:
    """All that training changes: weights and batch norms' statistics."""
    statistics = [buffer for name, buffer in module.named_buffers() if "running_" in name]
    return [weight.data for weight in module.parameters() if weight.requires_grad] + statistics


def _copy_of_state(module: LightningModule) -> list[Tensor]:
    return [tensor.clone() for tensor in _state(module)]


def _assign(module: LightningModule, values: list[Tensor]) -> None:
    for tensor, value in zip(_state(module), values, strict=True):
        tensor.copy_(value)


class Averaging(Callback):
    """Keeps a running mean of the weights, which replaces them when training ends.

    It helps as a decaying learning rate would, but without knowing at which epoch training stops.
    """

    def __init__(self, age: float) -> None:
        self.age = age
        self.mean: list[Tensor] = []
        self.updates = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.mean = [tensor.to(module.device) for tensor in self.mean]

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if not self.age:
            return
        steps_per_shard = trainer.datamodule.steps_per_shard  # type: ignore[attr-defined]
        if trainer.global_step % max(1, steps_per_shard // UPDATES_PER_SHARD):
            return
        if not self.mean:
            self.mean = _copy_of_state(module)
        speed = 1 / self.age - 1
        torch._foreach_lerp_(self.mean, _state(module), speed / (self.updates + speed))
        self.updates += 1

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.mean:
            _assign(module, self.mean)

    @contextmanager
    def applied(self, module: LightningModule) -> Iterator[None]:
        """Gives the module the averaged weights inside the block, and its own again afterwards."""
        live = _copy_of_state(module)
        _assign(module, self.mean or live)
        yield
        _assign(module, live)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mean = state["mean"]
        self.updates = state["updates"]


class EarlyStopping(Callback):
    """Scores held-out queries after each epoch. With a patience, it stops training and remembers the best epoch."""

    def __init__(self, measure: Callable[[Trainer], list[float]], averaging: Averaging, patience: int | None) -> None:
        """`measure` gives the score to report, and the one to stop by."""
        self.measure = measure
        self.averaging = averaging
        self.patience = patience
        self.scores: list[float] = []
        self.best: list[Tensor] = []

    @property
    def best_epoch(self) -> int:
        """From 1. A gain too small to be worth a longer refit does not count."""
        best = 0
        for index, score in enumerate(self.scores):
            if score > self.scores[best] * (1 + SMALLEST_GAIN):
                best = index
        return best + 1

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        with self.averaging.applied(module):
            for name, buffer in module.named_buffers():
                if "running_" in name:  # each device has its own, and the first's are the ones saved
                    buffer.copy_(trainer.strategy.broadcast(buffer.cpu()))
            reported, decisive = self.measure(trainer)
            self.scores.append(decisive)
            if self.patience and self.best_epoch == len(self.scores):
                self.best = _copy_of_state(module)
        module.log("score", reported, rank_zero_only=True)
        trainer.should_stop |= self._is_out_of_patience(trainer)

    def restore_best(self, module: LightningModule) -> None:
        if self.best:
            _assign(module, self.best)

    def _is_out_of_patience(self, trainer: Trainer) -> bool:
        if not self.patience:
            return False
        epochs = len(self.scores)
        # Short epochs get more patience, so that it covers enough steps.
        for_short_epochs = min(10, int(MIN_STEPS_OF_PATIENCE // trainer.num_training_batches))
        patience = max(self.patience, epochs // 5, for_short_epochs)
        return epochs - self.best_epoch >= patience

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scores = state["scores"]
        self.best = state["best"]
