"""Heads: from a session's vector to a loss, or to a probability for every item."""

import torch
from torch import Tensor, nn

from datamodules.encoder import Shape
from datamodules.sequences import Step
from zoo.networks.embeddings import ItemVectors, RowTable
from zoo.networks.losses import Observer, softmax_loss, top_columns


class SoftmaxHead(nn.Module):
    """Session-based matrix factorisation: a logit is the session's vector times the item's, plus the item's bias."""

    def __init__(self, shape: Shape, vectors: ItemVectors, bias: bool) -> None:
        super().__init__()
        self.shape, self.vectors = shape, vectors
        self.biases = RowTable(shape, 1, deviation=0) if bias else None

    def loss(self, sessions: Tensor, step: Step) -> Tensor:
        return self.cross_entropy(sessions, step)[0]

    def cross_entropy(self, sessions: Tensor, step: Step, observe: Observer | None = None) -> tuple[Tensor, Tensor]:
        """The summed loss and each target's probability."""
        target_logits = (sessions * self.vectors(step.targets)).sum(dim=1)
        if self.biases:
            target_logits = target_logits + self.biases(step.targets)[:, 0]
        tokens, columns = self.columns(step)
        biases = None
        if self.shape.sampled:  # logQ: a negative stands for 1 / chance items. The spare column stands for none.
            biases = nn.functional.pad(-step.log_chances, (0, 1), value=-1e4)
            biases = biases + self.biases(tokens)[:, 0] if self.biases else biases
        elif self.biases:
            biases = self.biases.weight[tokens, 0]
        return softmax_loss(sessions, self.vectors(tokens), biases, target_logits, columns, observe)

    def columns(self, step: Step) -> tuple[Tensor | slice, Tensor]:
        """The tokens in a step's softmax, and each target's column: its own, or else a spare one at the end."""
        if not self.shape.sampled:
            return slice(self.shape.n_trained), step.targets
        tokens = torch.cat([step.negatives, step.negatives[-1:]])
        found = torch.searchsorted(step.negatives, step.targets)
        return tokens, torch.where(tokens[found] == step.targets, found, len(step.negatives))

    def table(self) -> Tensor:
        """The vectors of all items that can be recommended."""
        return self.vectors(slice(self.shape.n_classes))

    def probabilities(self, sessions: Tensor, table: Tensor) -> Tensor:
        biases = self.biases.weight[: self.shape.n_classes, 0] if self.biases else None
        logits = nn.functional.linear(sessions, table, biases)
        return torch.softmax(logits, dim=1, out=logits)


class MultiStageHead(nn.Module):
    """Stage one ranks all items. Two tied heads re-rank its best, and a trainable mix joins the three.

    A session is stage one's input followed by one vector for each further head.
    """

    OUTSIDE = 1e-6

    def __init__(self, first: SoftmaxHead, items: ItemVectors, shortlist: int) -> None:
        super().__init__()
        self.first, self.items, self.shortlist = first, items, shortlist
        self.mix = nn.Parameter(torch.zeros(2))

    def loss(self, sessions: Tensor, step: Step) -> Tensor:
        opening, further = self._parts(sessions)
        tokens, columns = self.first.columns(step)
        size = min(self.shortlist, self.first.shape.n_trained if isinstance(tokens, slice) else len(tokens) - 1)
        best = [columns.new_empty(0, size)]
        first_loss, first = self.first.cross_entropy(opening, step, lambda part: best.append(top_columns(part, size)))
        chosen = torch.cat(best)
        is_target = chosen == columns[:, None]
        if not isinstance(tokens, slice):
            chosen = torch.where(is_target, step.targets[:, None], tokens[chosen])
        second = (self._rerank(further, chosen) * is_target[:, None]).sum(dim=2) + self.OUTSIDE
        mixed = torch.cat([first[:, None], second], dim=1).detach().mul(self.weights()).sum(dim=1)
        return first_loss - second.log().sum() - mixed.log().sum()

    def weights(self) -> Tensor:
        weights = nn.functional.pad(self.mix.sigmoid(), (1, 0), value=1)
        return weights / weights.sum()

    def table(self) -> Tensor:
        return self.first.table()

    def probabilities(self, sessions: Tensor, table: Tensor) -> Tensor:
        opening, further = self._parts(sessions)
        first, weights = self.first.probabilities(opening, table), self.weights()
        chosen = top_columns(first, min(self.shortlist, first.shape[1]))
        second = (self._rerank(further, chosen) * weights[1:, None]).sum(dim=1)
        return first.mul_(weights[0]).scatter_add_(1, chosen, second)

    def _parts(self, sessions: Tensor) -> tuple[Tensor, Tensor]:
        width = self.items.rows.embedding_dim
        return sessions[:, : -2 * width], sessions[:, -2 * width :].unflatten(1, (2, width))

    def _rerank(self, further: Tensor, tokens: Tensor) -> Tensor:
        """Sessions x heads x shortlist. Each distinct item is embedded once."""
        distinct, inverse = tokens.unique(return_inverse=True)
        logits = further @ self.items(distinct).T
        return logits.gather(2, inverse[:, None].expand(-1, 2, -1)).float().softmax(dim=2)
