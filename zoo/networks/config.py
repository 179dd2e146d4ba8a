"""The options of the sequence networks. No torch here."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from datamodules.network_inputs.options import InputOptions
from datamodules.options import TIME, Column, Options
from zoo.config import ModelConfig


class TrainingConfig(Options):
    """How long a network trains, and the options of its optimiser."""

    epochs: int | None = Field(None, ge=1)
    """Null: stop early on an inner fold, then refit for as many epochs as did best."""
    max_epochs: int = Field(200, ge=1)
    """Where early stopping gives up."""
    patience: int = Field(3, ge=1)
    """Epochs without a gain before stopping; a fifth of the epochs so far, if that is more."""
    learning_rate: float = Field(4e-3, gt=0)
    weight_decay: float = Field(0.3, ge=0)
    schedule: Literal["constant", "linear", "one_cycle", "steps"] = "constant"
    """How the rate falls over a set number of epochs. Early stopping has no end in view, so keeps it constant."""
    averaging: float = Field(0.2, ge=0, le=0.5)
    """The model is a running mean of its weights, whose mean age is this share of the training. 0 turns it off."""


class NetworkConfig(ModelConfig, InputOptions):
    """The options that all sequence networks share. A subclass names its `network` and its `kind`."""

    model = "zoo.networks.model:NetworkModel"
    distributed = True
    network: ClassVar[str | type]
    """The LightningModule, or its place as `module:Class`."""

    width: int = Field(64, ge=2, le=4096)
    """The size of an item's vector."""
    dropout: float = Field(0.2, ge=0, lt=1)
    tied: bool = True
    """Score items with the table that embeds them, rather than with an output layer of its own."""
    item_bias: bool = True
    """Add a learned number for each item to its score."""
    lookahead: float = Field(0.0, ge=0, lt=1)
    """The share of the loss that goes to the three targets after the next. It helps where order is loose."""
    repeat_lags: int = Field(10, ge=0, le=256)
    """Where repeats are allowed, a further head may point back at the items of so many of the latest steps."""
    content_scale: float | None = Field(None, gt=0)
    """Start item vectors from their content times this. Null: add a learned projection of the content instead."""
    train: TrainingConfig = Field(default_factory=TrainingConfig)

    @property
    def needs_validation(self) -> bool:
        return self.train.epochs is None

    def columns(self) -> dict[str, Column]:
        return {name: column for name, column in self.features.items() if column and (column.known or name != TIME)}

    def code(self) -> list[Any]:
        return [*super().code(), type(self).network]

    def with_epochs(self, epochs: int) -> Self:
        train = self.train.model_copy(update={"epochs": epochs})
        return self.model_copy(update={"train": train})


class TransformerConfig(NetworkConfig):
    """The options that SASRec and XLNet share."""

    layers: int = Field(2, ge=1, le=64)
    heads: int = Field(2, ge=1)
    expansion: int = Field(2, ge=1, le=16)
    """The feed-forward layer's size, in widths."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads or self.width % 2:
            raise ValueError(f"width ({self.width}) must be even and a multiple of heads ({self.heads})")
        return self


class SasRecConfig(TransformerConfig):
    """SASRec: causal self-attention over the history."""

    network = "zoo.networks.sasrec:SasRec"
    kind: str = "sasrec"
    objective: Literal["causal"] = "causal"


class XLNetConfig(TransformerConfig):
    """XLNet-SMF: XLNet over the history, with a causal or a masked objective."""

    network = "zoo.networks.xlnet:XLNetSmf"
    kind: str = "xlnet_smf"
    block_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout inside XLNet's blocks. `dropout` acts on the event vectors."""


class LagConfig(NetworkConfig):
    """The options of the networks that read a fixed number of the latest events."""

    objective: Literal["causal"] = "causal"
    lags: int = Field(5, ge=1, le=256)
    """How many of the latest steps are fed in."""
    hidden: int = Field(256, ge=2, le=16384)
    """The size of the dense layers."""


class MlpConfig(LagConfig):
    """MLP-SMF: dense layers over the latest events."""

    network = "zoo.networks.mlp:MlpSmf"
    kind: str = "mlp_smf"


class GruConfig(LagConfig):
    """GRU-MS-SMF: a GRU over the latest events, with heads that re-rank a shortlist."""

    network = "zoo.networks.gru:GruMsSmf"
    kind: str = "gru_ms_smf"
    lookahead: float = Field(0.0, ge=0, le=0)
    """Always 0: it would show the later targets to the shortlist."""
    shortlist: int = Field(50, ge=0, le=1000)
    """How many of stage one's best items the two further heads re-rank. 0 leaves stage one alone."""
