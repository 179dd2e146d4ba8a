"""Heads: from a session's vector to a loss, or to a probability for every item."""

import torch
from torch import Tensor, nn

from datamodules.batches import Batch
from datamodules.encoder import Shape
from datamodules.sequences import Step
from zoo.networks.cpu_layers import linear
from zoo.networks.embeddings import ItemVectors, RowTable
from zoo.networks.training.losses import LEFT_OUT, Observer, softmax_loss, top_columns

LOOKAHEAD = 3
"""How many targets after the next share the `lookahead` part of the loss."""

Cells = tuple[Tensor, Tensor]
"""Rows and columns."""


class SoftmaxHead(nn.Module):
    """Session-based matrix factorisation: a logit is the session's vector times the item's, plus the item's bias."""

    def __init__(self, shape: Shape, vectors: ItemVectors, bias: bool, lookahead: float = 0) -> None:
        super().__init__()
        self.shape = shape
        self.vectors = vectors
        self.lookahead = lookahead
        self.biases = RowTable(shape, 1, deviation=0) if bias else None

    def loss(self, sessions: Tensor, step: Step, observe: Observer | None = None) -> tuple[Tensor, Tensor]:
        """The summed loss, and the probability of each of `step.targets`."""
        targets, shares = self._targets_ahead(step)
        logits = (sessions[:, None] * self.vectors(targets)).sum(dim=2)
        if self.biases:
            logits = logits + self.biases(targets)[..., 0]
        # All of a row's targets share the first one's column, so a sampled softmax holds them, drawn or not.
        is_duplicate = (targets[:, :, None] == targets[:, None, :]).tril(-1).any(dim=2)
        joint = logits.masked_fill(is_duplicate, LEFT_OUT).logsumexp(dim=1)
        tokens = self.tokens(step)
        barred = self.columns(step, targets)
        columns = barred[:, 0]
        if not self.shape.repeats:
            barred = torch.cat([barred, self._seen(step, columns)], dim=1)
        joint_loss, joint_probabilities = softmax_loss(
            sessions, self.vectors(tokens), self._biases(step), joint, columns, barred, step.importances, observe
        )
        # The shared column is then split among the targets in it.
        loss = joint_loss + _total(joint - (logits * shares).sum(dim=1), step)
        own_logits = logits[:, : step.targets.shape[1]]
        return loss, joint_probabilities[:, None] * (own_logits - joint[:, None]).detach().exp()

    def _targets_ahead(self, step: Step) -> tuple[Tensor, Tensor]:
        """Each row's targets, then one of each of the rows after it in its window; and their shares of its loss.

        A row with too few after it is padded with its own.
        """
        if not self.lookahead:
            return step.targets, step.shares
        gaps = torch.arange(1, LOOKAHEAD + 1, device=step.targets.device)
        slots = step.batch.slots
        window_starts = slots - step.batch.positions.flatten()[slots]
        rows = torch.arange(len(slots), device=slots.device)[:, None]
        later = (rows + gaps).clamp(max=len(slots) - 1)
        in_window = (later == rows + gaps) & (window_starts[later] == window_starts[rows])
        later = torch.where(in_window, later, rows)
        later_shares = (self.lookahead / gaps / (1 / gaps).sum()).expand(len(slots), -1)
        targets = torch.cat([step.targets, step.targets[later, 0]], dim=1)
        return targets, torch.cat([(1 - self.lookahead) * step.shares, later_shares], dim=1)

    def _biases(self, step: Step) -> Tensor | None:
        """The bias of each column of a step's softmax."""
        if not self.shape.sampled:
            return self.biases.weight[: self.shape.n_trained, 0] if self.biases else None
        # logQ: a negative stands for 1 / (its probability of being drawn) items. The spare column stands for none.
        corrections = nn.functional.pad(-step.log_probabilities, (0, 1), value=LEFT_OUT)
        if not self.biases:
            return corrections
        return corrections + self.biases(self.tokens(step))[:, 0]

    def tokens(self, step: Step) -> Tensor | slice:
        """The tokens in a step's softmax. A sampled one ends in a spare column, for a target that was not drawn."""
        if not self.shape.sampled:
            return slice(self.shape.n_trained)
        return torch.cat([step.negatives, step.negatives[-1:]])

    def columns(self, step: Step, tokens: Tensor) -> Tensor:
        """Where these tokens stand in a step's softmax."""
        if not self.shape.sampled:
            return tokens
        found = torch.searchsorted(step.negatives, tokens.contiguous())
        was_drawn = self.tokens(step)[found] == tokens  # type: ignore[index]
        spare_column = len(step.negatives)
        return torch.where(was_drawn, found, spare_column)

    def _seen(self, step: Step, target_columns: Tensor) -> Tensor:
        """For each target, the columns of the earlier items in its window, padded with its own column.

        Those items will never be recommended, so they are left out of the softmax.
        """
        tokens = step.batch.event_tokens
        columns = self.columns(step, tokens)  # once for each event, and not for each row that it is in
        places, _, shares = step.batch.earlier(step.batch.tokens.shape[1])
        exists = (shares > 0) & (tokens < self.shape.n_trained)[places]
        return torch.where(exists, columns[places], target_columns[:, None])

    def table(self) -> Tensor:
        """The vectors of all items that can be recommended."""
        return self.vectors(slice(self.shape.n_classes))

    def probabilities(self, sessions: Tensor, table: Tensor, barred: Cells | None = None) -> Tensor:
        """The softmax over all items, with 0 in the `barred` cells."""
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
    """What a re-ranking head gives a target outside the shortlist, so that its logarithm is finite."""

    def __init__(self, first: SoftmaxHead, items: ItemVectors, shortlist: int) -> None:
        super().__init__()
        self.first = first
        self.items = items
        self.shortlist = shortlist
        self.mix = nn.Parameter(torch.zeros(2))

    def loss(self, sessions: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The summed loss of the three heads and of their mix, and each row's first target's probability under the mix.

        Of a set it learns one target an epoch, as the others would be shown to the shortlist.
        """
        step = step._replace(targets=step.targets[:, :1], shares=torch.ones_like(step.shares[:, :1]))
        first_input, further = self._split(sessions)
        tokens = self.first.tokens(step)
        columns = self.first.columns(step, step.targets)
        n_columns = self.first.shape.n_trained if isinstance(tokens, slice) else len(tokens) - 1
        size = min(self.shortlist, n_columns)
        shortlists = [columns.new_empty(0, size)]

        def keep_shortlist(probabilities: Tensor) -> None:
            shortlists.append(top_columns(probabilities, size))

        first_loss, first = self.first.loss(first_input, step, keep_shortlist)
        chosen = torch.cat(shortlists)
        is_target = chosen == columns
        if not isinstance(tokens, slice):  # from the sampled softmax's columns to tokens
            chosen = torch.where(is_target, step.targets, tokens[chosen])
        second = (self._rerank(further, chosen) * is_target[:, None]).sum(dim=2) + self.OUTSIDE
        by_head = torch.cat([first, second], dim=1).detach()  # the mix trains only its own weights
        mixed = by_head.mul(self.weights()).sum(dim=1)
        loss = first_loss - _total(second.log().sum(dim=1) + mixed.log(), step)
        return loss, mixed.detach()[:, None]

    def weights(self) -> Tensor:
        """The three heads' weights in the mix, which add up to 1."""
        weights = nn.functional.pad(self.mix.sigmoid(), (1, 0), value=1)
        return weights / weights.sum()

    def table(self) -> Tensor:
        return self.first.table()

    def probabilities(self, sessions: Tensor, table: Tensor, barred: Cells | None = None) -> Tensor:
        first_input, further = self._split(sessions)
        first = self.first.probabilities(first_input, table, barred)
        weights = self.weights()
        chosen = top_columns(first, min(self.shortlist, first.shape[1]))
        second = (self._rerank(further, chosen) * weights[1:, None]).sum(dim=1)
        return first.mul_(weights[0]).scatter_add_(1, chosen, second)

    def _split(self, sessions: Tensor) -> tuple[Tensor, Tensor]:
        """Stage one's input, and the inputs of the two re-ranking heads."""
        width = self.items.rows.embedding_dim
        first_input = sessions[:, : -2 * width]
        further = sessions[:, -2 * width :].unflatten(1, (2, width))
        return first_input, further

    def _rerank(self, further: Tensor, tokens: Tensor) -> Tensor:
        """Probabilities within the shortlist: sessions x heads x shortlist."""
        with torch.autocast(further.device.type, enabled=False):
            if tokens.is_cpu:  # each distinct item is embedded once; a GPU would stop to count them
                distinct, inverse = tokens.unique(return_inverse=True)
                vectors = nn.functional.embedding(inverse, self.items(distinct))
            else:
                vectors = self.items(tokens)
            return (further.float() @ vectors.mT).softmax(dim=2)


class RepeatHead(nn.Module):
    """Moves a learned share of the probability to each of the latest steps, by how recent it is.

    An item table alone learns repeats slowly, item by item. The main head's probabilities are taken as given.
    """

    def __init__(self, shape: Shape, session_width: int, lags: int) -> None:
        super().__init__()
        self.shape = shape
        self.lags = lags
        self.gate = nn.Linear(session_width, lags)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, -3)

    def loss(self, sessions: Tensor, step: Step, target_probabilities: Tensor) -> Tensor:
        """`target_probabilities` are the main head's, for as many of each row's targets as it learned from."""
        n_targets = target_probabilities.shape[1]
        main_share, tokens, pointed = self._shares(sessions, step.batch)
        is_pointed_at = tokens[:, None] == step.targets[:, :n_targets, None]
        mixed = main_share * target_probabilities + (pointed[:, None] * is_pointed_at).sum(dim=2)
        shares = step.shares if n_targets > 1 else 1
        return -_total((mixed.clamp_min(1e-12).log() * shares).sum(dim=1), step)

    def mix(self, probabilities: Tensor, sessions: Tensor, batch: Batch) -> Tensor:
        """Scales the main head's probabilities in place, and adds the recent items' shares."""
        main_share, tokens, pointed = self._shares(sessions, batch)
        columns = tokens.clamp(max=self.shape.n_classes - 1).long()
        return probabilities.mul_(main_share).scatter_add_(1, columns, pointed)

    def _shares(self, sessions: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each session's split of the probability: the main head's share, the recent events' tokens, and theirs."""
        places, lags, within_step = batch.earlier(self.lags)
        tokens = batch.event_tokens[places]
        logits = self.gate(sessions).float().gather(1, lags) + within_step.log()
        logits = logits.masked_fill((within_step == 0) | (tokens >= self.shape.n_classes), LEFT_OUT)
        shares = nn.functional.pad(logits, (1, 0)).softmax(dim=1)
        return shares[:, :1], tokens, shares[:, 1:]


def _total(losses: Tensor, step: Step) -> Tensor:
    """The sum of the rows' losses, each by its importance."""
    return (losses if step.importances is None else losses * step.importances).sum()
