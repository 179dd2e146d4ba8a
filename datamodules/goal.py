"""What a run predicts. It is part of a log's schema, so splits, losses, counts and features all ask the same object."""

from datamodules.options import Options


class Goal(Options):
    """Which events answer a query. By default it is the one next event."""

    steps: bool = False
    """Events of a sequence that share a time are one step, such as a basket, and have no order among them."""
    window: int | None = None
    """The targets are all items of so long a time, in the unit of the events' times. None: those of the next step."""
    target: tuple[str, ...] = ()
    """The conditions that a target meets. Other events are only evidence."""

    @property
    def has_sets(self) -> bool:
        """Whether a query may have several targets."""
        return self.steps or self.window is not None
