"""The LightningModule that every sequence network builds on."""

import warnings
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import SEQUENCE, Shape
from datamodules.sequences import Step
from zoo.networks.config import NetworkConfig
from zoo.networks.embeddings import ItemVectors, RowTable, SetVectors, table
from zoo.networks.heads import Cells, MultiStageHead, RepeatHead, SoftmaxHead
from zoo.networks.training.callbacks import Averaging
from zoo.networks.training.optimiser import RowAdamW, rate_factor
from zoo.networks.uploads import upload


class Network[Config: NetworkConfig](LightningModule, ABC):
    """Holds the item vectors, the head and the training. A subclass adds its layers and `encode`."""

    def __init__(self, config: Config, shape: Shape, session_width: int | None = None) -> None:
        """`session_width` is the size of what `encode` gives to an untied head, if not `config.width`."""
        super().__init__()
        self.config = config
        self.shape = shape
        self.features = [feature for feature in shape.features if feature.name != SEQUENCE]
        self.items = ItemVectors(shape, config.width, config.content_scale)
        self.session_width = session_width or config.width
        width = self.session_width
        outputs = self.items if config.tied else ItemVectors(shape, width, config.content_scale)
        self.head: SoftmaxHead | MultiStageHead = SoftmaxHead(shape, outputs, config.item_bias, config.lookahead)
        self.users = table(shape.features[-1].size, width) if config.user_embedding else None
        has_repeat_head = shape.repeats and config.repeat_lags
        self.repeat_head = RepeatHead(shape, width, config.repeat_lags) if has_repeat_head else None
        self.sets = SetVectors(shape, config.width)
        self.for_targets = _zero_layer(width) if shape.goal.target else None
        """Turns a session that predicts the next event into one that predicts the next target."""
        self.averaging = Averaging(config.train.averaging)
        self._lacks_content = shape.content_width > 0

    @abstractmethod
    def encode(self, batch: Batch) -> Tensor:
        """A session vector for each of `batch.slots`."""

    def forward(self, batch: Batch) -> Tensor:
        with self.items.with_sets(self.sets(batch.members, self.items) if batch.members else None):
            sessions = self.encode(batch)
        if self.for_targets:
            change = self.for_targets(sessions[:, : self.session_width])
            sessions = _plus(sessions, change if batch.is_goal is None else change * batch.is_goal[:, None])
        if self.users:
            users = batch.features[SEQUENCE].flatten()[batch.slots]
            sessions = _plus(sessions, self.users(users) * (users > 0)[:, None])  # an unknown user adds nothing
        return sessions

    def training_step(self, step: Step) -> Tensor:
        return self.loss(step) * step.weight

    def loss(self, step: Step) -> Tensor:
        """Summed over the step's targets."""
        sessions = self(step.batch)
        loss, target_probabilities = self.head.loss(sessions, step)
        if self.repeat_head:
            loss = loss + self.repeat_head.loss(sessions[:, : self.session_width], step, target_probabilities)
        return loss

    def probabilities(self, sessions: Tensor, batch: Batch, table: Tensor, barred: Cells | None) -> Tensor:
        """Every item's probability for each session of `batch.slots`. `table` comes from `head.table()`."""
        probabilities = self.head.probabilities(sessions, table, barred)
        if not self.repeat_head:
            return probabilities
        return self.repeat_head.mix(probabilities, sessions[:, : self.session_width], batch)

    def setup(self, stage: str) -> None:
        # Lightning warns that it will use this class's hook, which is what is meant.
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningModule` but")
        for module in self.modules():
            if isinstance(module, RowTable):  # NCCL cannot reduce sparse gradients
                module.sparse = self.shape.sampled and self.trainer.world_size == 1
        if stage == "fit" and self._lacks_content:
            self.set_content(self.trainer.datamodule.content())  # type: ignore[attr-defined]

    def set_content(self, content: Tensor) -> None:
        """Hands each token's content to the item vectors. Unless it has been done by then, training does it."""
        for module in self.modules():
            if isinstance(module, ItemVectors):
                module.set_content(content)
        self._lacks_content = False

    def transfer_batch_to_device(self, step: Step, device: torch.device, dataloader_idx: int) -> Step:
        return upload(step, device)

    def configure_callbacks(self) -> list[Callback]:
        return [self.averaging]

    def configure_optimizers(self) -> Any:
        train = self.config.train
        optimiser = RowAdamW(self._parameter_groups(), train.learning_rate, train.weight_decay)
        schedule = train.schedule if train.epochs else "constant"
        factor = partial(rate_factor, schedule, total=int(self.trainer.estimated_stepping_batches))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: factor(step))  # checkpoints skip a lambda
        return [optimiser], [{"scheduler": scheduler, "interval": "step"}]

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """The tables that are updated by row, the other matrices, and the biases and norms, which do not decay."""
        by_row = {module.weight for module in self.modules() if isinstance(module, RowTable) and self.shape.sampled}
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        return [
            {"params": [weight for weight in weights if weight in by_row], "by_row": True},
            {"params": [weight for weight in weights if weight not in by_row and weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]


def _zero_layer(width: int) -> nn.Linear:
    layer = nn.Linear(width, width)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _plus(sessions: Tensor, vectors: Tensor) -> Tensor:
    """Adds to the first columns of the sessions, which are the main head's."""
    return sessions + nn.functional.pad(vectors, (0, sessions.shape[1] - vectors.shape[1]))
