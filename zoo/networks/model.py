"""A sequence network under the model contract."""

import math
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field
from pytorch_lightning import Trainer
from safetensors.numpy import load_file
from torch import Tensor

from datamodules.encoder import OPTIONAL, Encoder, Shape
from datamodules.events import Events, Queries
from datamodules.sequences import SequenceDataModule
from datamodules.utils.arrays import save_arrays
from datamodules.utils.threads import thread_limit
from datamodules.validation.folds import HeldOut
from datamodules.validation.metrics import MAX_VALIDATION_QUERIES, Metric, ranks_of
from datamodules.validation.samples import sample
from zoo.contract import Context, Model, State, class_at
from zoo.devices import chosen_device
from zoo.networks.base import Network
from zoo.networks.config import NetworkConfig
from zoo.networks.scoring import Scorer
from zoo.networks.training.callbacks import EarlyStopping
from zoo.networks.training.warm_start import can_carry_over, carry_over, place_new_items
from zoo.topk import Catalogue, Ranking

LOW_NOISE_METRIC = Metric("ndcg", 50)
MIN_QUERIES_FOR_METRIC = 5000
"""With fewer validation queries, early stopping follows LOW_NOISE_METRIC instead of the run's metric."""
UPDATE_SHARE = 0.25
"""An update trains for this share of the fit's epochs, or for more if those are too few steps."""
MIN_UPDATE_STEPS = 100
MIN_UPDATE_RATE = 0.25
"""An update that still has fewer steps takes that much less of the learning rate, but at least this share."""


def build_network(config: NetworkConfig, shape: Shape) -> Network:
    """An untrained network of the class that the config names."""
    return class_at(type(config).network)(config, shape)


def _for_warm_start(config: NetworkConfig, fitted_epochs: int, steps_an_epoch: int) -> NetworkConfig:
    """The config with the short training of an update."""
    for_enough_steps = min(math.ceil(MIN_UPDATE_STEPS / steps_an_epoch), fitted_epochs)
    epochs = max(math.ceil(UPDATE_SHARE * fitted_epochs), for_enough_steps)
    # So few events may all be alike, and at the fit's rate they would push out what the network knew.
    rate = config.train.learning_rate * min(max(epochs * steps_an_epoch / MIN_UPDATE_STEPS, MIN_UPDATE_RATE), 1)
    train = config.train.model_copy(update={"epochs": epochs, "schedule": "linear", "learning_rate": rate})
    return config.model_copy(update={"train": train})


def _tensors(network: Network) -> dict[str, Tensor]:
    """The network's weights and buffers by name. Unlike the state dict, this names a tied table only once."""
    return {name: tensor.data for name, tensor in (*network.named_parameters(), *network.named_buffers())}


class NetworkState(State):
    """How the network was trained."""

    epochs: int = 1
    """As the spec set them, or as many as did best."""
    loss: Literal["exact", "sampled"] = "exact"
    features: list[str] = Field(default_factory=list)


class NetworkModel(Model[NetworkConfig]):
    """Encodes events, trains the config's `Network`, and answers with its softmax over all items."""

    probabilistic = True
    state_type = NetworkState

    state: NetworkState
    encoder: Encoder
    network: Network
    _fitted_scorer: Scorer | None = None

    def _fit(self, events: Events, context: Context) -> None:
        data = SequenceDataModule(events, self.config, context.seed, context.repeats)
        self._build(self.config, data, context)
        self._train(data, context)

    def update(self, earlier: Self, events: Events, is_new: np.ndarray, context: Context) -> None:
        """A warm start: a few epochs of the new events, mixed with a replay of old ones."""
        self.catalogue = Catalogue.of(events, context.repeats)
        data = SequenceDataModule(events, self.config, context.seed, context.repeats, earlier.encoder, is_new)
        self._build(_for_warm_start(self.config, earlier.state.epochs, data.n_steps), data, context)
        if not can_carry_over(earlier.network, self.network):
            super().update(earlier, events, is_new, context)
            return
        self.network.set_content(data.content())
        carry_over(earlier.network, earlier.encoder, self.network, self.encoder)
        place_new_items(earlier.encoder, self.network, self.encoder, events)
        if is_new.any():
            self._train(data, context)
        else:
            self._prepare_to_score()
        self.state = earlier.state.model_copy(update={"completed": self.state.completed})

    def _build(self, config: NetworkConfig, data: SequenceDataModule, context: Context) -> None:
        torch.manual_seed(context.seed)
        self.encoder = data.encoder
        self.network = build_network(config, data.shape)
        has_output = self.encoder.tokens[: data.events.n_items] < data.shape.n_classes
        self.catalogue = self.catalogue.only(has_output)

    def _train(self, data: SequenceDataModule, context: Context) -> None:
        train = self.network.config.train
        stopping = self._early_stopping(context)
        callbacks = [stopping] if stopping else []
        completed = context.train(
            self.network,
            data,
            max_epochs=train.epochs or train.max_epochs,
            callbacks=callbacks,
            least_steps=data.steps_per_shard,
        )
        if stopping:
            stopping.restore_best(self.network)

        # A fresh module lets go of the trainer, and with it the optimiser's state and the training data.
        weights = self.network.state_dict()
        self.network = build_network(self.config, data.shape)
        self.network.load_state_dict(weights)
        self._prepare_to_score()
        best_epoch = stopping.best_epoch if stopping and stopping.scores else 1
        self.state = NetworkState(
            completed=completed,
            epochs=train.epochs or best_epoch,
            loss="sampled" if data.shape.sampled else "exact",
            features=[feature.name.strip("<>") for feature in data.shape.features],
        )

    def _early_stopping(self, context: Context) -> EarlyStopping | None:
        """The callback that scores validation queries. With a set number of epochs it only reports, for sweeps."""
        if context.validation is None:
            return None
        held_out = sample(context.validation, MAX_VALIDATION_QUERIES, context.seed)
        # On few queries a short list's hits are mostly noise, whose peak would stop training far too soon.
        decisive = context.metric if len(held_out) >= MIN_QUERIES_FOR_METRIC else LOW_NOISE_METRIC
        measure = partial(self._measure, held_out, [context.metric, decisive])
        patience = None if self.config.train.epochs else self.config.train.patience
        return EarlyStopping(measure, self.network.averaging, patience)

    def refit_config(self) -> NetworkConfig:
        return self.config.with_epochs(self.state.epochs)

    def needs(self) -> set[str]:
        return self.encoder.needs()

    def prefers(self) -> set[str]:
        used = {feature.name for feature in self.encoder.shape.features}
        return {field for name, field in OPTIONAL.items() if name in used} | set(self.encoder.shape.marks)

    @cached_property
    def item_vectors(self) -> np.ndarray:  # type: ignore[override]
        """A unit row for each item code, or zeros."""
        vectors = np.zeros((len(self.catalogue.counts), self.config.width), np.float32)
        by_token = self.network.items(slice(self.encoder.shape.n_classes)).detach()
        vectors[self.encoder.classes] = torch.nn.functional.normalize(by_token).cpu().numpy()
        return vectors

    def save(self, folder: Path) -> None:
        save_arrays(self.encoder.arrays, folder / "encoder.safetensors")
        (folder / "shape.json").write_text(self.encoder.shape.model_dump_json())
        weights = {name: tensor.cpu().numpy() for name, tensor in _tensors(self.network).items()}
        save_arrays(weights, folder / "weights.safetensors")

    def load(self, folder: Path) -> None:
        shape = Shape.model_validate_json((folder / "shape.json").read_text())
        self.encoder = Encoder(self.config, shape, load_file(folder / "encoder.safetensors"))
        self.network = build_network(self.config, shape)
        weights = load_file(folder / "weights.safetensors")
        for name, tensor in _tensors(self.network).items():
            tensor.copy_(torch.from_numpy(weights[name]).view(tensor.shape))
        self._prepare_to_score()

    def _top_k(self, queries: Queries, k: int, catalogue: Catalogue) -> Ranking:
        return self._scorer().top_k(queries, k, catalogue)

    def _score(self, queries: Queries, candidates: np.ndarray) -> np.ndarray:
        return self._scorer().score(queries, candidates)

    def _scorer(self) -> Scorer:
        """The fitted network's scorer or, while it still trains, a new one with its current item vectors."""
        return self._fitted_scorer or Scorer(self.network, self.encoder)

    def _measure(self, held_out: HeldOut, metrics: list[Metric], trainer: Trainer) -> list[float]:
        """The metrics' values. Each device ranks its own queries, without padding, and the gains are summed."""
        shard = held_out.take(slice(trainer.global_rank, None, trainer.world_size))
        self.network.eval()
        ranks = ranks_of(self.top_k(shard.queries, max(metric.k for metric in metrics)).items, shard.targets)
        self.network.train()
        sums = torch.tensor([metric.gains(ranks).sum() for metric in metrics], device=self.network.device)
        return (trainer.strategy.reduce(sums, reduce_op="sum") / len(held_out)).tolist()

    def _prepare_to_score(self) -> None:
        self.network.eval().to(chosen_device())
        self._fitted_scorer = Scorer(self.network, self.encoder)
        self.reads_unseen = self.encoder.needs_every_stop  # an unseen item then reads as a rare one
        threads = thread_limit()
        if threads:
            torch.set_num_threads(threads)
