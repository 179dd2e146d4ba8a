"""Heads: from a session's vector to a loss, or to a probability for every item."""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from datamodules.sequences import Step
from zoo.networks.cpu_layers import linear
from zoo.networks.embeddings import ItemVectors, RowTable
from zoo.networks.losses import LEFT_OUT, Observer, softmax_loss, top_columns

LOOKAHEAD = 3

Cells = tuple[Tensor, Tensor]
"""Rows and columns."""


class SoftmaxHead(nn.Module):
    """Session-based matrix factorisation: a logit is the session's vector times the item's, plus the item's bias."""

    def __init__(self, shape: Shape, vectors: ItemVectors, bias: bool, lookahead: float = 0) -> None:
        super().__init__()
        self.shape, self.vectors, self.lookahead = shape, vectors, lookahead
        self.biases = RowTable(shape, 1, deviation=0) if bias else None

    def loss(self, sessions: Tensor, step: Step, observe: Observer | None = None) -> tuple[Tensor, Tensor]:
        """The summed loss and each target's probability."""
        answers, shares = self._answers(step)
        logits = (sessions[:, None] * self.vectors(answers)).sum(dim=2)
        if self.biases:
            logits = logits + self.biases(answers)[..., 0]
        # All of a row's answers share its target's column, so a sampled softmax holds them, drawn or not.
        counted = ~(answers[:, :, None] == answers[:, None, :]).tril(-1).any(dim=2)
        joint = logits.masked_fill(~counted, LEFT_OUT).logsumexp(dim=1)
        tokens, barred = self.tokens(step), self.columns(step, answers)
        columns = barred[:, 0]
        if not self.shape.repeats:
            barred = torch.cat([barred, self._seen(step, columns)], dim=1)
        loss, target_probabilities = softmax_loss(
            sessions, self.vectors(tokens), self._biases(step), joint, columns, barred, observe
        )
        return loss + (joint - logits @ shares).sum(), target_probabilities * (logits[:, 0] - joint).detach().exp()

    def _answers(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each target and those after it in its window, and their shares of the loss. The target fills a short row."""
        gaps = torch.arange(LOOKAHEAD + 1 if self.lookahead else 1, device=step.targets.device)
        slots = step.batch.slots
        windows = slots - step.batch.positions.flatten()[slots]
        own = torch.arange(len(slots), device=slots.device)[:, None]
        later = (own + gaps).clamp(max=len(slots) - 1)
        later = torch.where((later == own + gaps) & (windows[later] == windows[own]), later, own)
        shares = self.lookahead / gaps[1:] / (1 / gaps[1:]).sum()
        return step.targets[later], nn.functional.pad(shares, (1, 0), value=1 - self.lookahead)

    def _biases(self, step: Step) -> Tensor | None:
        if not self.shape.sampled:
            return self.biases.weight[: self.shape.n_trained, 0] if self.biases else None
        # logQ: a negative stands for 1 / chance items. The spare column stands for none.
        corrections = nn.functional.pad(-step.log_probabilities, (0, 1), value=LEFT_OUT)
        return corrections + self.biases(self.tokens(step))[:, 0] if self.biases else corrections

    def tokens(self, step: Step) -> Tensor | slice:
        """The tokens in a step's softmax. A sampled one ends in a spare column, for a target that was not drawn."""
        return torch.cat([step.negatives, step.negatives[-1:]]) if self.shape.sampled else slice(self.shape.n_trained)

    def columns(self, step: Step, tokens: Tensor) -> Tensor:
        """Where these tokens stand in a step's softmax."""
        if not self.shape.sampled:
            return tokens
        found = torch.searchsorted(step.negatives, tokens)
        return torch.where(self.tokens(step)[found] == tokens, found, len(step.negatives))  # type: ignore[index]

    def _seen(self, step: Step, own: Tensor) -> Tensor:
        """For each target, the columns of the earlier items in its window, padded with its own.

        They will never be recommended, so the network should not spend itself on pushing them down.
        """
        tokens = step.batch.tokens.flatten()
        lags, exists = step.batch.lags(step.batch.tokens.shape[1])
        exists &= (tokens < self.shape.n_trained)[lags]
        return torch.where(exists, self.columns(step, tokens)[lags], own[:, None])

    def table(self) -> Tensor:
        """The vectors of all items that can be recommended."""
        return self.vectors(slice(self.shape.n_classes))

    def probabilities(self, sessions: Tensor, table: Tensor, barred: Cells | None = None) -> Tensor:
        biases = self.biases.weight[: self.shape.n_classes, 0] if self.biases else None
        logits = linear(sessions, table, biases)
        if barred:
            logits[barred] = LEFT_OUT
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

    def loss(self, sessions: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        opening, further = self._parts(sessions)
        tokens, columns = self.first.tokens(step), self.first.columns(step, step.targets)
        size = min(self.shortlist, self.first.shape.n_trained if isinstance(tokens, slice) else len(tokens) - 1)
        best = [columns.new_empty(0, size)]
        first_loss, first = self.first.loss(opening, step, lambda part: best.append(top_columns(part, size)))
        chosen = torch.cat(best)
        is_target = chosen == columns[:, None]
        if not isinstance(tokens, slice):
            chosen = torch.where(is_target, step.targets[:, None], tokens[chosen])
        second = (self._rerank(further, chosen) * is_target[:, None]).sum(dim=2) + self.OUTSIDE
        mixed = torch.cat([first[:, None], second], dim=1).detach().mul(self.weights()).sum(dim=1)
        return first_loss - second.log().sum() - mixed.log().sum(), mixed.detach()

    def weights(self) -> Tensor:
        weights = nn.functional.pad(self.mix.sigmoid(), (1, 0), value=1)
        return weights / weights.sum()

    def table(self) -> Tensor:
        return self.first.table()

    def probabilities(self, sessions: Tensor, table: Tensor, barred: Cells | None = None) -> Tensor:
        opening, further = self._parts(sessions)
        first, weights = self.first.probabilities(opening, table, barred), self.weights()
        chosen = top_columns(first, min(self.shortlist, first.shape[1]))
        second = (self._rerank(further, chosen) * weights[1:, None]).sum(dim=1)
        return first.mul_(weights[0]).scatter_add_(1, chosen, second)

    def _parts(self, sessions: Tensor) -> tuple[Tensor, Tensor]:
        width = self.items.rows.embedding_dim
        return sessions[:, : -2 * width], sessions[:, -2 * width :].unflatten(1, (2, width))

    def _rerank(self, further: Tensor, tokens: Tensor) -> Tensor:
        """Sessions x heads x shortlist. Each distinct item is embedded once."""
        distinct, inverse = tokens.unique(return_inverse=True)
        with torch.autocast(further.device.type, enabled=False):
            vectors = nn.functional.embedding(inverse, self.items(distinct))
            return (further.float() @ vectors.mT).softmax(dim=2)


class RepeatHead(nn.Module):
    """Moves a share of the probability to the latest items, by their places. An item table alone learns this slowly,
    item by item. The other head's probabilities are taken as given.
    """

    def __init__(self, shape: Shape, session_width: int, lags: int) -> None:
        super().__init__()
        self.shape, self.lags = shape, lags
        self.gate = nn.Linear(session_width, lags)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, -3)

    def recent(self, batch: Batch) -> Tensor:
        slots, exists = batch.lags(self.lags)
        return batch.tokens.flatten()[slots].masked_fill(~exists, self.shape.blank)

    def loss(self, sessions: Tensor, step: Step, target_probabilities: Tensor) -> Tensor:
        recent = self.recent(step.batch)
        given = torch.cat([target_probabilities[:, None], recent == step.targets[:, None]], dim=1)
        return -(self._shares(sessions, recent) * given).sum(dim=1).clamp_min(1e-12).log().sum()

    def mix(self, probabilities: Tensor, sessions: Tensor, recent: Tensor) -> Tensor:
        shares, columns = self._shares(sessions, recent), recent.clamp(max=self.shape.n_classes - 1).long()
        return probabilities.mul_(shares[:, :1]).scatter_add_(1, columns, shares[:, 1:])

    def _shares(self, sessions: Tensor, recent: Tensor) -> Tensor:
        """Of the other head, then of each recent item."""
        logits = self.gate(sessions).float().masked_fill(recent >= self.shape.n_classes, LEFT_OUT)
        return nn.functional.pad(logits, (1, 0)).softmax(dim=1)
